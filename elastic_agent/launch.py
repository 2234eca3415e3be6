"""torchrun's arguments in, an exit code out."""

import contextlib
import dataclasses
import json
import logging
import os
import socket
import time
import uuid
from argparse import Namespace

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec
from torch.distributed.elastic.multiprocessing import SignalException

from elastic_agent import preflight, report
from elastic_agent.api import ResilientAgent
from elastic_agent.logs import logging_to_stderr
from elastic_agent.policy.model import RestartPolicy, overridden
from elastic_agent.signals import exit_on_stop_signals
from rendezvous.errors import ExcludedError, ResilientError, UsageError
from rendezvous.handler import EtcdHandler
from rendezvous.settings import (
    ETCD_BACKENDS,
    Settings,
    Ticket,
    etcd_settings,
    fixed_size,
    node_name,
    parse_conf,
)

log = logging.getLogger(__name__)

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_EXCLUDED = 200


def launch(args: Namespace) -> int:
    """Run an agent for the output of `flags.parse`."""
    exit_on_stop_signals()
    node = socket.gethostname()
    with contextlib.suppress(UsageError):  # It is raised again below, where it can be logged.
        node = node_name(args.node_name, os.environ)
    with logging_to_stderr(node):
        try:
            result = _agent(args).run()
        except SignalException as stop:
            log.info("%s", stop)
            return 128 + stop.sigval
        except ResilientError as error:
            report.publish([f"error: {error}"], level=logging.ERROR)
            if isinstance(error, ExcludedError):
                return EXIT_EXCLUDED
            return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED
        _record_failure(result)
        return EXIT_FAILED if result.is_failed() else 0


def _agent(args: Namespace) -> ResilientAgent:
    ticket = _ticket(args)
    policy = _policy(args)
    preflight.check_script(args)
    try:
        config, entrypoint, arguments = torchrun.config_from_args(_for_torch(args, ticket))
        # The two classes share their field names, so this follows whichever torch is installed.
        shared = {f.name for f in dataclasses.fields(WorkerSpec)} & vars(config).keys()
        spec = WorkerSpec(
            local_world_size=config.nproc_per_node,
            rdzv_handler=EtcdHandler(ticket),
            entrypoint=entrypoint,
            args=tuple(arguments),
            **{name: getattr(config, name) for name in shared},
        )
    except UsageError:
        raise
    except (ValueError, OSError) as error:
        raise UsageError(f"{str(error).rstrip('.')}. See torchrun --help.") from None
    if signals := getattr(config, "signals_to_handle", None):
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = signals  # as stock does
    return ResilientAgent(
        spec,
        config.logs_specs,
        config.start_method,
        log_line_prefix_template=config.log_line_prefix_template,
        restart_policy=policy,
    )


def _for_torch(args: Namespace, ticket: Ticket) -> Namespace:
    """The arguments, less those of the rendezvous, about which torch would give wrong warnings."""
    if args.monitor_interval <= 0:
        raise UsageError(f"--monitor-interval is {args.monitor_interval}. Give a number above 0.")
    ours = {
        "nnodes": str(ticket.size),
        "nproc_per_node": preflight.workers_per_node(args.nproc_per_node),
        "max_restarts": args.max_restarts or 0,
        "rdzv_backend": "static",
        "rdzv_conf": "",
        "node_rank": 0,
    }
    return Namespace(**vars(args) | ours)


def _ticket(args: Namespace) -> Ticket:
    size = _size(args.nnodes)
    node = node_name(args.node_name, os.environ)
    if args.node_rank is not None and args.node_rank < 0:
        raise UsageError(f"--node-rank is {args.node_rank}. Seats are numbered from 0.")
    if args.rdzv_backend in ETCD_BACKENDS and not args.standalone:
        conf = parse_conf(args.rdzv_conf)
        settings = etcd_settings(args.rdzv_endpoint, args.rdzv_id, conf, os.environ)
        return Ticket(settings, size, node, args.local_addr, asks_for=args.node_rank)
    if size > 1:
        given = "--standalone" if args.standalone else f"--rdzv-backend {args.rdzv_backend}"
        raise UsageError(
            f"--nnodes {size} needs etcd, and this is {given}. Pass "
            "--rdzv-backend etcd --rdzv-endpoint HOST:2379 --rdzv-id NAME instead."
        )
    is_named = args.rdzv_id != "none" and not args.standalone
    settings = Settings(args.rdzv_id if is_named else str(uuid.uuid4()))
    if args.rdzv_backend == "static" and not args.standalone:
        address, port = preflight.static_endpoint(args)
        return Ticket(settings, 1, node, address, store_port=port)
    return Ticket(settings, 1, node, args.local_addr)


def _size(nnodes: str) -> int:
    try:
        least, most = torchrun.parse_min_max_nnodes(nnodes)
    except (ValueError, RuntimeError):
        raise UsageError(f"--nnodes is {nnodes!r}. Give the gang's size, as N or N:N.") from None
    return fixed_size(least, most)


def _policy(args: Namespace) -> RestartPolicy:
    policy = RestartPolicy.load(args.restart_policy) if args.restart_policy else RestartPolicy()
    grace = getattr(args, "shutdown_timeout", None)
    if grace is None:
        grace = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    return overridden(
        policy,
        max_restarts=preflight.count("--max-restarts", args.max_restarts),
        shutdown_timeout=preflight.count("--shutdown-timeout", grace),
    )


def _record_failure(result: RunResult) -> None:
    """Leave the cause where a scheduler that started torchrun looks for it, in torch's format."""
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    for failure in result.failures.values():
        text = str(failure.message)
        extra = {"py_callstack": text, "timestamp": str(int(time.time()))}
        message = {"message": text.partition("\n")[0], "extraInfo": extra}
        try:
            with open(path, "w") as file:
                json.dump({"message": message | {"errorCode": failure.exitcode}}, file)
        except OSError as error:
            log.warning("cannot write TORCHELASTIC_ERROR_FILE: %s.", error)
