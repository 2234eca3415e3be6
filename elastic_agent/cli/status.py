"""`resilient status`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from elastic_agent.cli.jobs import add_job_flags, with_job
from rendezvous.keys import Keys
from rendezvous.records import Election, Job, Progress
from rendezvous.roster import Roster
from rendezvous.store import Store
from rendezvous.text import counted, printable


def configure(parser: ArgumentParser) -> None:
    add_job_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> int:
    status = with_job(args, _status)
    print(json.dumps(status, indent=2) if args.json else "\n".join(map(printable, _lines(status))))
    return 0


async def _status(store: Store, keys: Keys, roster: Roster, job: Job) -> dict[str, Any]:
    gang, election = roster.gang(job), roster.one(Election)
    arbiter = gang.members.get(election.agent) if election else None
    spares = (m for m in gang.members.values() if m.agent not in gang.seats and gang.is_usable(m))
    return {
        "job": keys.job_id,
        "run": job.run,
        "phase": job.phase if job.verdict or gang.members else "abandoned",
        "round": job.round,
        "restarts": job.restarts,
        "budget_used": job.tally.budget_used,
        "size": job.terms.size,
        "reason": job.reason,
        "waiting_for": (roster.one(Progress) or Progress()).note if arbiter else "",
        "arbiter": arbiter.node if arbiter else None,
        "seats": [
            {
                "seat": seat.number,
                "node": seat.node,
                "address": seat.address,
                "agent": seat.agent,
                "present": seat.agent in gang.members,
            }
            for seat in sorted(gang.seats.values(), key=lambda seat: seat.number)
        ],
        "spares": [
            {"node": spare.node, "address": spare.address, "agent": spare.agent}
            for spare in sorted(spares, key=lambda member: member.arrival)
        ],
        "excluded": [{"node": e.node, "reason": e.reason} for e in gang.excluded.values()],
    }


def _lines(status: dict[str, Any]) -> Iterator[str]:
    yield (
        f"job {status['job']}: {status['phase']}, round {status['round']}, "
        f"{counted(status['restarts'], 'restart')} ({status['budget_used']} charged to the budget)"
    )
    yield from (f"  {text}" for text in (status["reason"], status["waiting_for"]) if text)
    has_ended = status["phase"] in ("succeeded", "failed")
    for seat in status["seats"]:
        gone = "" if seat["present"] or has_ended else "  (its agent is gone)"
        yield f"seat {seat['seat']:<4} {seat['node']}  {seat['address']}{gone}"
    yield from (f"spare     {spare['node']}  {spare['address']}" for spare in status["spares"])
    yield from (f"excluded  {entry['node']}  {entry['reason']}" for entry in status["excluded"])
