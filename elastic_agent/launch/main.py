"""torchrun's arguments in, an exit code out."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import socket
import time
from argparse import Namespace

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec
from torch.distributed.elastic.multiprocessing import SignalException

from elastic_agent.agent.api import ResilientAgent
from elastic_agent.agent.signals import exit_on_stop_signals
from elastic_agent.launch import argument_checks
from elastic_agent.launch.join_request import request_for, size_of
from elastic_agent.platforms.kubernetes.advice import advice
from elastic_agent.platforms.kubernetes.pod import Pod, this_pod
from elastic_agent.policy.model import RestartPolicy, overridden
from elastic_agent.reporting import report
from elastic_agent.reporting.logs import logging_to_stderr
from rendezvous.errors import (
    ExcludedError,
    RecordError,
    RecreateError,
    ResilientError,
    UnreachableError,
    UsageError,
)
from rendezvous.handler import EtcdHandler
from rendezvous.records import Job
from rendezvous.settings import JoinRequest, Settings, node_name
from rendezvous.store import RefusedError, StoreError

log = logging.getLogger(__name__)

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_EXCLUDED = 200
EXIT_RECREATE = 201
# The operator re-creates a pod at once, so one that cannot work would do so in a tight loop.
POD_PAUSE = 10.0


def launch(args: Namespace) -> int:
    """Run an agent for the output of `flags.parse`."""
    exit_on_stop_signals()
    node = socket.gethostname()
    with contextlib.suppress(UsageError):  # It is raised again below, where it can be logged.
        node = node_name(args.node_name, os.environ)
    pod = request = None
    began = time.monotonic()
    with logging_to_stderr(node) as rename:
        try:
            is_alone = size_of(args.nnodes) == 1 and not args.rdzv_backend.startswith("etcd")
            pod = this_pod(os.environ, is_alone=is_alone)
            request = request_for(args, pod)
            rename(request.node)
            result = _agent(args, request, pod).run()
        except SignalException as stop:
            log.info("%s", stop)
            return 128 + stop.sigval
        except Exception as error:
            if not isinstance(error, ResilientError):
                log.exception("this agent has met a bug of torchrun-resilient. Please report it.")
            report.publish([f"error: {error}"], level=logging.ERROR)
            code = _exit_code(error, request if pod and pod.job else None)
            if pod and code in (EXIT_EXCLUDED, EXIT_RECREATE):
                time.sleep(max(0, POD_PAUSE - (time.monotonic() - began)))
            return code
        _record_failure(result)
        return EXIT_FAILED if result.is_failed() else 0


def _exit_code(error: Exception, replica: JoinRequest | None) -> int:
    """A `replica` of a PyTorchJob that exits below 128 fails the whole job."""
    if isinstance(error, ExcludedError):
        return EXIT_EXCLUDED
    if isinstance(error, RecreateError):
        return EXIT_RECREATE
    if replica and (
        isinstance(error, UnreachableError) or asyncio.run(_is_under_way(replica.settings))
    ):
        return EXIT_RECREATE
    return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED


async def _is_under_way(settings: Settings) -> bool:
    """Whether this submission has started a round. If that cannot be told, it may have."""
    key = settings.keys.job
    with contextlib.closing(settings.open_store()) as store:
        try:
            job = (await store.read(key)).get(key, Job)
        except RefusedError:
            return False
        except RecordError:
            return True
        except StoreError:
            return not settings.is_child  # A child that is not there has most likely never been.
    return bool(job and job.tasks and job.terms.submission == settings.submission)


def _agent(args: Namespace, request: JoinRequest, pod: Pod | None) -> ResilientAgent:
    policy = _policy(args)
    for text in advice(pod, request.size, policy) if pod else ():
        log.warning("%s", text)
    argument_checks.check_script(args)
    try:
        config, entrypoint, arguments = torchrun.config_from_args(_for_torch(args, request))
        # The two classes share their field names, so this follows whichever torch is installed.
        shared = {f.name for f in dataclasses.fields(WorkerSpec)} & vars(config).keys()
        spec = WorkerSpec(
            local_world_size=config.nproc_per_node,
            rdzv_handler=EtcdHandler(request),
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
    agent = ResilientAgent(
        spec,
        config.logs_specs,
        config.start_method,
        log_line_prefix_template=config.log_line_prefix_template,
        restart_policy=policy,
    )
    agent._pod = pod
    return agent


def _for_torch(args: Namespace, request: JoinRequest) -> Namespace:
    """The arguments, less those of the rendezvous, about which torch would give wrong warnings."""
    if args.monitor_interval <= 0:
        raise UsageError(f"--monitor-interval is {args.monitor_interval}. Give a number above 0.")
    ours = {
        "nnodes": str(request.size),
        "nproc_per_node": argument_checks.workers_per_node(args.nproc_per_node),
        "max_restarts": args.max_restarts or 0,
        "rdzv_backend": "static",
        "rdzv_conf": "",
        "node_rank": 0,
    }
    return Namespace(**vars(args) | ours)


def _policy(args: Namespace) -> RestartPolicy:
    policy = RestartPolicy.load(args.restart_policy) if args.restart_policy else RestartPolicy()
    grace = getattr(args, "shutdown_timeout", None)
    if grace is None:
        grace = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    return overridden(
        policy,
        max_restarts=argument_checks.count("--max-restarts", args.max_restarts),
        shutdown_timeout=argument_checks.count("--shutdown-timeout", grace),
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
