"""Passes the job's events to the policy's `notify` command."""

import json
import logging
from collections.abc import Sequence

from elastic_agent.process.command import run_command
from elastic_agent.reporting.events import event_json
from rendezvous.records.job import Event, Job

log = logging.getLogger(__name__)

NOTIFY_LIMIT = 10.0


async def notify(argv: Sequence[str], job_id: str, job: Job, event: Event) -> None:
    text = json.dumps(event_json(job_id, job.run, event)) + "\n"
    if problem := await run_command(argv, limit=NOTIFY_LIMIT, stdin=text.encode()):
        log.warning(
            "the notify command %s. This event was not delivered: %s", problem, event.message
        )
