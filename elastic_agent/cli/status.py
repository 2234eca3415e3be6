"""`resilient status`."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence

from elastic_agent.cli.job_flags import add_job_flags, client_for, settings_for
from elastic_agent.cli.output import clock, show, table
from elastic_agent.client import views
from elastic_agent.client.reading import call, describe_jobs, job_ids, problems_first
from elastic_agent.client.views import Json
from rendezvous.errors import ResilientError
from rendezvous.store import Store
from rendezvous.util.text import counted, duration

WATCH_EVERY = 1.0
_ROWS = 16  # in each section, without --all
_PLACES = {"failed": 0, "gone": 1, "excluded": 2, "stalled": 3, "stopping": 4}  # bad seats first
_CLEAR = "\x1b[H\x1b[2J"


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "Show a job's phase and progress, which node has which seat, why each spare has no seat, "
        "the excluded nodes, the latest snapshot and checkpoint, and the limit on a hang. Problems "
        "come first. Without a job id, list all jobs in etcd."
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="Print a JSON object, or without a job id a list of objects.",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"Show every row. By default, each section of a job is cut to {_ROWS} rows.",
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="Show the status again whenever it changes, until Ctrl-C. With `--json`, print one "
        "line for each change.",
    )
    add_job_flags(parser)


def run(args: Namespace) -> int:
    settings_for(args)  # A bad flag must end the command, even with --watch.
    if not args.watch:
        show(*_look(args), as_json=args.json)
        return 0
    before = None
    while True:
        try:
            data, lines = _look(args)
        except ResilientError as error:
            data, lines = {"error": str(error)}, [f"error: {error}"]
        if args.json and data != before:
            print(json.dumps(data), flush=True)
        elif data != before:
            print(_CLEAR if sys.stdout.isatty() else "\n" if before else "", end="")
            show(data, lines, as_json=False)
        before = data
        time.sleep(WATCH_EVERY)


def _look(args: Namespace) -> tuple[object, list[str]]:
    """Return the JSON and the text for one job, or for all jobs if no id is given."""
    if args.rdzv_id:
        status = client_for(args).status()
        return status, list(_lines(status, sys.maxsize if args.all else _ROWS))
    settings = settings_for(args)

    async def read_all(store: Store) -> dict[str, Json]:
        ids = await job_ids(store, settings.keys)
        return await describe_jobs(store, settings, ids, views.status)

    jobs = problems_first(call(settings, read_all).values())
    return jobs, table([("JOB", "PHASE", "ROUND", "SEATS", "SPARES", "LATEST"), *map(_row, jobs)])


def _row(job: Json) -> Sequence[object]:
    counts = job.get("round", ""), job.get("size", ""), len(job.get("spares", ()))
    return job["job"], job["phase"], *counts, job["reason"]


def _lines(status: Json, most: int) -> Iterator[str]:
    yield (
        f"job {status['job']}: {status['phase']}, round {status['round']}, "
        f"{counted(status['restarts'], 'restart')} ({status['budget_used']} charged to the budget)"
    )
    notes = [
        status["reason"],
        status["saved"],
        status["waiting_for"],
        status["provider_problem"],
        *status["unreadable"],
        *(f"WARNING: {warning}" for warning in status["warnings"]),
    ]
    if failed := status["failed_saves"]:
        notes.append(f"{counted(failed, 'checkpoint')} could not be saved: see `resilient history`")
    if status["phase"] == "abandoned":
        notes.insert(0, "all of the job's agents are gone. Its last known state:")
    yield from (f"  {note}" for note in notes if note)
    if (progress := status["progress"])["collectives"]:
        step = f"step {progress['step']}, " if progress["step"] else ""
        count = counted(progress["collectives"], "collective")
        yield f"  progress: {step}{count} in this round, as of {clock(progress['time'])}"
    if status["snapshot"] or status["checkpoint"]:
        yield f"  last snapshot: {_step_and_age(status['snapshot'])}"
        yield f"  last checkpoint: {_step_and_age(status['checkpoint'])}"
    if status["phase"] in views.LIVE_PHASES:
        yield f"  hang limit: {status['hang_limit']['why']}"

    yield from _section("excluded", [(e["node"], e["reason"]) for e in status["excluded"]], most)
    yield from _section("unfit", [(u["node"], u["reason"]) for u in status["unfit"]], most)
    stragglers = [(s["node"], f"rank {s['rank']}") for s in status["stragglers"]]
    yield from _section("stragglers", stragglers, most)
    seats = sorted(status["seats"], key=lambda seat: _PLACES.get(seat["state"], len(_PLACES)))
    states = ", ".join(f"{n} {state}" for state, n in Counter(s["state"] for s in seats).items())
    has_domains = any(agent["failure_domain"] for agent in (*seats, *status["spares"]))
    rows = [(s["seat"], *_location(s, has_domains), s["state"], _warmth(s)) for s in seats]
    yield from _section(f"seats ({states})", rows, most)
    spares = [
        (*_location(s, has_domains), _warmth(s), f"no seat: {s['why_no_seat']}")
        for s in status["spares"]
    ]
    yield from _section(f"spares ({len(spares)})", spares, most)


def _step_and_age(latest: Json | None) -> str:
    if latest is None:
        return "none"
    if latest["time"] is None:
        return f"step {latest['step']}, found on the disk"
    return f"step {latest['step']}, {duration(max(0, round(time.time() - latest['time'])))} ago"


def _section(title: str, rows: Sequence[Sequence[object]], most: int) -> Iterator[str]:
    if rows:
        yield f"{title}:"
        yield from (f"  {line}" for line in table(rows[:most]))
    if len(rows) > most:
        yield f"  and {len(rows) - most} more (--all lists them)"


def _location(agent: Json, with_domain: bool) -> list[str]:
    location = [agent["node"], agent["address"]]
    if with_domain:
        location.append(f"in {domain}" if (domain := agent["failure_domain"]) else "no domain")
    return location


def _warmth(agent: Json) -> str:
    return "warm" if agent["warm"] else "cold"
