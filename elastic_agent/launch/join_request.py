"""From torchrun's rendezvous flags, and the pod if there is one, to a `JoinRequest`."""

import logging
import os
import secrets
import uuid
from argparse import Namespace
from dataclasses import replace

from elastic_agent.platforms.kubernetes import advice
from elastic_agent.platforms.kubernetes.pod import Pod
from rendezvous.errors import UsageError
from rendezvous.settings import (
    ETCD_BACKENDS,
    JoinRequest,
    Settings,
    etcd_settings,
    fixed_size,
    node_name,
    parse_conf,
    parse_endpoint,
)
from rendezvous.util.net import is_local, join_host_port

log = logging.getLogger(__name__)

STOCK_PORTS = {"static": 29500, "c10d": 29400}
# The endpoint's host may be scheduled long after the others.
CHILD_WAIT = 1800.0


def size_of(nnodes: str) -> int:
    bounds = nnodes.split(":")
    try:
        least, most = map(int, bounds * 2 if len(bounds) == 1 else bounds)
    except ValueError:
        raise UsageError(f"--nnodes is {nnodes!r}. Give the gang's size, as N or N:N.") from None
    return fixed_size(least, most)


def request_for(args: Namespace, pod: Pod | None) -> JoinRequest:
    size = size_of(args.nnodes)
    if args.node_rank is not None and args.node_rank < 0:
        raise UsageError(f"--node-rank is {args.node_rank}. Seats are numbered from 0.")
    node, handle = _node(args, pod), pod.handle if pod else ""
    if args.rdzv_backend in ETCD_BACKENDS and not args.standalone:
        settings = _settings(args, args.rdzv_endpoint, pod, None)
        return JoinRequest(settings, size, node, args.local_addr, args.node_rank, handle=handle)
    # A second replica of a job of one seat is a spare, and must not run the job again.
    if size == 1 and (args.standalone or not (pod and pod.job)):
        return replace(_alone(args, node), handle=handle)
    if args.standalone or args.rdzv_backend not in STOCK_PORTS:
        given = "--standalone" if args.standalone else f"--rdzv-backend {args.rdzv_backend}"
        raise UsageError(
            f"--nnodes {size} needs etcd, and this is {given}. Pass "
            "--rdzv-backend etcd --rdzv-endpoint HOST:2379 --rdzv-id NAME instead."
        )
    host, port = _child_endpoint(args)
    settings = _settings(args, join_host_port(host, port), pod, "default")
    if settings.tls_files is not None:
        raise UsageError(
            "the etcd that an agent runs has no TLS. Use --rdzv-backend etcd for that."
        )
    if "read_timeout" not in parse_conf(args.rdzv_conf):
        settings = replace(settings, connect_timeout=settings.join_timeout or CHILD_WAIT)
    return JoinRequest(
        *(replace(settings, is_child=True), size, node, args.local_addr, args.node_rank),
        handle=handle,
        hosts_etcd=_is_host(args, host, pod),
    )


def _node(args: Namespace, pod: Pod | None) -> str:
    given = args.node_name or os.environ.get("NODE_NAME") or (pod.node if pod else None)
    if pod and not given:
        log.warning("%s", advice.NODE_NAME)
        given = f"{pod.name}/{secrets.token_hex(3)}"
    return node_name(given, os.environ)


def _settings(args: Namespace, endpoint: str, pod: Pod | None, fallback_id: str | None) -> Settings:
    job_id = args.rdzv_id
    if pod and pod.job and job_id in ("", "none"):
        job_id = f"{pod.api.namespace}/{pod.job}"
    conf, submission = parse_conf(args.rdzv_conf), pod.job_uid if pod else None
    return etcd_settings(
        endpoint, job_id, conf, os.environ, submission=submission, fallback_id=fallback_id
    )


def _alone(args: Namespace, node: str) -> JoinRequest:
    is_named = args.rdzv_id != "none" and not args.standalone
    settings = Settings(args.rdzv_id if is_named else str(uuid.uuid4()))
    if args.rdzv_backend != "static" or args.standalone:
        return JoinRequest(settings, 1, node, args.local_addr)
    address, port = _named_endpoint(args)
    return JoinRequest(settings, 1, node, address, store_port=port)


def _named_endpoint(args: Namespace) -> tuple[str, int]:
    """Port 0 if the flags do not say."""
    if args.rdzv_endpoint or args.rdzv_backend == "c10d":
        return parse_endpoint(args.rdzv_endpoint or "localhost", STOCK_PORTS[args.rdzv_backend])[1]
    if not 0 <= (port := args.master_port or 0) < 65536:
        raise UsageError(f"--master-port is {port}. Give a port below 65536.")
    return args.master_addr.strip("[]"), port


def _child_endpoint(args: Namespace) -> tuple[str, int]:
    host, port = _named_endpoint(args)
    return host, port or STOCK_PORTS["static"]


def _is_host(args: Namespace, host: str, pod: Pod | None) -> bool:
    said = parse_conf(args.rdzv_conf).get("is_host")
    if said is not None:
        return said.lower() in ("1", "true", "t", "yes", "y")
    if args.rdzv_backend == "static" and args.node_rank is not None:
        return bool(args.node_rank == 0)
    return bool(pod and pod.name == host.partition(".")[0]) or is_local(host)
