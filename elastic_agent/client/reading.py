"""Reads jobs from their store, for `JobClient` and the dashboard."""

import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from elastic_agent.client.history import archived_history, history
from elastic_agent.client.views import Json, View
from elastic_agent.platforms.job_keys import keys_for_command
from rendezvous.arbiter.roster import Roster
from rendezvous.archive import ArchivedRun, RunSummary, summaries_in
from rendezvous.errors import RecordError, ResilientError
from rendezvous.keys import Keys
from rendezvous.options import parse_conf
from rendezvous.records.agents import AgentRecord, Challenge, Election
from rendezvous.records.job import Event, Job
from rendezvous.settings import Settings, etcd_settings
from rendezvous.store import ForeignServerError, RefusedError, Store, StoreError, read_until
from rendezvous.util.aio import LoopThread, within

log = logging.getLogger(__name__)

T = TypeVar("T")

_WORST_FIRST = ("failed", "abandoned", "unreadable", "stalled", "waiting", "restarting", "running")
# A job with live agents elects an arbiter within about this time.
ELECTION_WAIT = 1.5
# etcd scans all later keys for each page, so small pages would take quadratic time.
KEYS_IN_A_PAGE = 2000


def command_settings(
    endpoint: str, job_id: str | None, conf: str | Mapping[str, object], fallback_id: str
) -> Settings:
    """Return settings that reach an external etcd, or an embedded one with any key of this user."""
    settings = etcd_settings(endpoint, job_id, parse_conf(conf), fallback_id=fallback_id)
    return replace(settings, find_keys=partial(keys_for_command, os.environ, settings.login))


def call(settings: Settings, work: Callable[[Store], Awaitable[T]], hint: str = "") -> T:
    """Open the store, and block until `work` is done. `hint` is shown if etcd does not answer."""

    async def run() -> T:
        with contextlib.closing(settings.open_store()) as store, explaining_store_errors(hint):
            return await work(store)

    with contextlib.closing(LoopThread()) as loop:
        return loop.call(run())


def keys_of(settings: Settings, job_id: str) -> Keys:
    return Keys(settings.prefix, job_id)


async def describe_jobs(
    store: Store, settings: Settings, ids: Iterable[str], describe: Callable[[View], Json]
) -> dict[str, Json]:
    """Return a row for each job, by id. A job that was forgotten since it was listed has none."""
    rows = {}
    for job_id in ids:
        try:
            if view := await read_view(store, keys_of(settings, job_id)):
                rows[job_id] = describe(view)
        except RecordError as error:
            rows[job_id] = {"job": job_id, "phase": "unreadable", "reason": str(error)}
    return rows


def problems_first(rows: Iterable[Json]) -> list[Json]:
    places = {phase: place for place, phase in enumerate(_WORST_FIRST)}
    return sorted(rows, key=lambda row: (places.get(row["phase"], len(places)), row["job"]))


async def job_ids(store: Store, keys: Keys) -> list[str]:
    """Return all jobs' ids. Each page of keys starts at a new job, to skip a large job's keys."""
    top, found = keys.all_jobs, set[str]()
    last = top + "\0"
    while page := await store.keys_after(top, last, KEYS_IN_A_PAGE):
        name, slash, _ = page[-1].removeprefix(top).partition("/")
        last = top + name + slash
        page += (await store.read(last + "job")).entries
        found |= {keys.job_id_in(k) for k in page if k.removeprefix(top).partition("/")[2] == "job"}
    return sorted(found)


async def read_view(store: Store, keys: Keys) -> View | None:
    """Return None if there is no such job. Raises `RecordError` if its record is unreadable."""
    roster = Roster(store, keys)
    await roster.load()
    job = roster.one(Job)
    if job and not job.verdict and roster.all(AgentRecord) and not roster.one(Election):
        await within(ELECTION_WAIT, read_until(store, keys.election, wanted=lambda f: f.entries))
        await roster.load()
    if keys.job in roster.unreadable:
        raise roster.unreadable[keys.job]
    job = roster.one(Job)
    return View(keys.job_id, job, roster, _silent_agents(job, roster, keys)) if job else None


def _silent_agents(job: Job, roster: Roster, keys: Keys) -> set[str]:
    """The agents that have not answered a challenge, other than the arbiter."""
    silent, members = set(roster.all(Challenge)), roster.all(AgentRecord)
    if job.verdict:  # An agent that leaves with the verdict is challenged too, but after it.
        ends = [e.number for e in roster.all(Event).values() if e.type == job.phase]
        ended_at = roster.revision_of(keys.event(max(ends, default=0)))
        return {agent for agent in silent if roster.revision_of(keys.challenge(agent)) < ended_at}
    if not (election := roster.one(Election)) or election.agent not in members:
        return silent
    if not job.resumed_at:
        # An arbiter that came after the last one's final mark is about to challenge the others.
        marked_at, arrival = roster.revision_of(keys.last_seen), members[election.agent].arrival
        silent |= {agent for agent, m in members.items() if m.arrival < marked_at <= arrival}
    return silent - {election.agent}


async def read_run_summaries(store: Store, keys: Keys) -> dict[int, RunSummary | None]:
    """The job's earlier runs by their numbers, oldest first. An unreadable summary is None."""
    try:
        return summaries_in(keys, await store.read(keys.run_summaries))
    except RefusedError as error:  # An etcd user may have been granted only the job's own keys.
        log.warning("cannot read the earlier runs of job %s: %s.", keys.job_id, error)
        return {}


async def read_earlier_run(store: Store, keys: Keys, number: int) -> Json | None:
    """Return None if that run is not kept. Raises `RecordError` if its record is unreadable."""
    key = keys.archived_run(number)
    run = (await store.read(key)).get(key, ArchivedRun)
    return archived_history(keys.job_id, run) if run else None


async def read_history(store: Store, keys: Keys, view: View) -> Json:
    """The history of the run in `view`, with the earlier runs, newest first."""
    current, earlier = history(view, time.time()), []
    # Each run may be a megabyte, so they are read one at a time.
    for number in reversed(await read_run_summaries(store, keys)):
        try:
            if run := await read_earlier_run(store, keys, number):
                earlier.append(run)
        except RecordError as error:
            log.warning("skipping an earlier run: %s", error)
    return current | {"earlier_runs": earlier}


@contextlib.contextmanager
def explaining_store_errors(hint: str = "") -> Iterator[None]:
    try:
        yield
    except (RefusedError, ForeignServerError) as error:
        raise ResilientError(f"{error}.") from None
    except StoreError as error:
        message = f"{error}. Check --rdzv-endpoint, and that etcd is running. {hint}"
        raise ResilientError(message.rstrip()) from None
