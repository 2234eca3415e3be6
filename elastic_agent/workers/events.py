"""Implements `--event-log-handler`: records one of torch's events for each worker that ends."""

import json
import socket

from torch.distributed.elastic import events
from torch.distributed.elastic.agent.server import WorkerSpec

from elastic_agent.workers import Assignment, WorkerExit


def record(spec: WorkerSpec, assignment: Assignment, worker_exit: WorkerExit) -> None:
    """Blocks for as long as the event handler does."""
    handler = getattr(spec, "event_log_handler", "null")
    if handler == "null":
        return
    state = (
        "SUCCEEDED" if worker_exit.finished else "TERMINATED" if worker_exit.stopped else "FAILED"
    )
    details = {
        "group_world_size": assignment.size,
        "local_rank": worker_exit.local_rank,
        "exit_code": -worker_exit.signal if worker_exit.signal else worker_exit.exit_code,
        "worker_pid": worker_exit.pid,
    }
    event = events.Event(
        f"torchelastic.worker.status.{state}",
        events.EventSource.WORKER,
        metadata={
            "run_id": assignment.job_id,
            "global_rank": worker_exit.rank,
            "group_rank": assignment.seat,
            "worker_id": str(worker_exit.pid),
            "role": spec.role,
            "hostname": socket.gethostname(),
            "state": state,
            "raw_error": worker_exit.recorded or None,
            "metadata": json.dumps(details),
            "agent_restarts": assignment.restarts,
        },
    )
    events.record(event, handler)
