"""Passes the job's events to the policy's `notify` command."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from elastic_agent.workers.command import run_command
from rendezvous.records import Event, Job

log = logging.getLogger(__name__)

NOTIFY_LIMIT = 10.0

# Users' programs read these, so they are chosen here and not by what happens to be stored.
_EVENT_FIELDS = {"number", "time", "type", "round", "message", "rule", "node", "time_lost"}
_CAUSE_FIELDS = {"kind", "node", "seat", "rank", "exit_code", "signal", "error", "detail"}


def event_json(job_id: str, run: str, event: Event) -> dict[str, Any]:
    fields = event.model_dump(include=_EVENT_FIELDS, exclude_none=True)
    if event.cause:
        fields["cause"] = event.cause.model_dump(include=_CAUSE_FIELDS)
    return {"id": f"{run}-{event.number}", "job": job_id, "run": run, **fields}


async def notify(argv: Sequence[str], job_id: str, job: Job, event: Event) -> None:
    text = json.dumps(event_json(job_id, job.run, event)) + "\n"
    if problem := await run_command(argv, limit=NOTIFY_LIMIT, stdin=text.encode()):
        log.warning("notify %s. It missed this: %s", problem, event.message)
