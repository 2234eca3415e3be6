"""Pure: what is kept of a job's earlier runs.

Each earlier run has two records that never change: a small `RunSummary` for lists, and an
`ArchivedRun` that holds the run's history. Both are written by the transaction that begins the
next run, so a run is always either the current run or a complete archived run.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

from pydantic import OnErrorOmit

from rendezvous.core import resumes
from rendezvous.core.account import ledger
from rendezvous.core.account.replay import progress_by_round, replay
from rendezvous.core.gang import Gang
from rendezvous.keys import Keys
from rendezvous.records.account import Account, LastSeen
from rendezvous.records.agents import Report, RoundProgress
from rendezvous.records.base import Count, Record
from rendezvous.records.code import Code
from rendezvous.records.job import Event, Job, Phase
from rendezvous.records.state import Resume
from rendezvous.store import Change, Delete, Put, ReadResult

KEPT_RUNS = 10
# By default, etcd refuses a request of more than 1.5 MiB.
MAX_ARCHIVE_BYTES = 1_000_000
# etcd limits the changes in a transaction. Any further surplus runs go when the next run begins.
MAX_DELETED_RUNS = 16

R = TypeVar("R", bound=Record)


class RunSummary(Record):
    run: str
    phase: Literal[Phase, "abandoned"]
    reason: str
    restarts: Count
    account: Account  # settled up to the run's end, or until the run was replaced


class ArchivedRun(Record):
    job: Job
    replaced: float  # when the next run began, on the wall clock of the agent that began it
    # As in a current run, an event of a type that only a later release knows is skipped.
    events: tuple[OnErrorOmit[Event], ...]
    progress: dict[str, RoundProgress]  # as `Gang.all_progress`
    last_seen: LastSeen | None = None
    resume: Resume | None = None  # of the last round

    @property
    def phase(self) -> Literal[Phase, "abandoned"]:
        if self.job.verdict:
            return self.job.phase
        return "stopped" if self.job.shutdown.allocation_end else "abandoned"

    @property
    def gang(self) -> Gang:
        return Gang(
            job=self.job,
            reports={"": Report(run=self.job.run, round=self.job.round, resume=self.resume)},
            progress=progress_by_round(self.progress).get(self.job.round),
            last_seen=self.last_seen,
            events=self.events,
            all_progress=self.progress,
        )

    @property
    def summary(self) -> RunSummary:
        gang, job = self.gang, self.job
        end = ledger.last_seen(gang, self.replaced) if self.phase == "stopped" else self.replaced
        account, _ = ledger.read(gang, end)
        return RunSummary(
            run=job.run, phase=self.phase, reason=job.reason, restarts=job.restarts, account=account
        )


def keys_to_read(keys: Keys) -> tuple[str, ...]:
    """The keys that `changes_for` needs in `found`."""
    return keys.events, keys.all_progress, keys.last_seen, keys.reports, keys.run_summaries


def changes_for(keys: Keys, job: Job, found: ReadResult, now: float) -> list[Change]:
    """Return the changes that archive the run `job`, and delete the runs that are not kept."""
    archived = _archived(keys, job, found, now)
    summaries = summaries_in(keys, found)
    number = max(summaries, default=0) + 1
    changes: list[Change] = [
        Put(keys.run_summary(number), archived.summary.encode()),
        Put(keys.archived_run(number), archived.encode()),
    ]
    for surplus in _surplus(summaries)[:MAX_DELETED_RUNS]:
        changes += [Delete(keys.run_summary(surplus)), Delete(keys.archived_run(surplus))]
    return changes


def summaries_in(keys: Keys, found: ReadResult) -> dict[int, RunSummary | None]:
    """The summaries by their numbers, oldest first. An unreadable summary is None."""
    names = {key: keys.split(key)[1] for key in found.under(keys.run_summaries)}
    return {
        int(name): found.readable(key, RunSummary)
        for key, name in names.items()
        if name.isdecimal()
    }


def _surplus(summaries: Mapping[int, RunSummary | None]) -> list[int]:
    """Return the oldest runs, which are deleted to make room for one more.

    The run that trained longest stays, so that a series of failed launches cannot push it out.
    """

    def training_time(number: int) -> float:
        summary = summaries[number]
        return summary.account.seconds.get("training", 0) if summary else 0

    newest_first = sorted(summaries, reverse=True)
    longest = max(newest_first, key=training_time, default=None)
    others = [number for number in newest_first if number != longest]
    return others[KEPT_RUNS - 2 :]


def _archived(keys: Keys, job: Job, found: ReadResult, now: float) -> ArchivedRun:
    def readable(folder: str, kind: type[R]) -> dict[str, R]:
        records = ((key, found.readable(key, kind)) for key in found.under(folder))
        return {keys.split(key)[1]: record for key, record in records if record}

    events = [e for e in readable(keys.events, Event).values() if e.number <= job.changes.events]
    reports = {a: r for a, r in readable(keys.reports, Report).items() if r.run == job.run}
    progress = readable(keys.all_progress, RoundProgress)
    gang = Gang(job, reports=reports, events=events, all_progress=progress)
    # The first release stored no account, so compute one before any event is left out.
    account = job.account or replay(gang, now)[0]
    archived = ArchivedRun(
        job=job.replace(
            account=account, layout={"arguments": ()}, code=Code(), changes={"moved": ()}
        ),
        replaced=now,
        events=(),
        progress=progress,
        last_seen=found.readable(keys.last_seen, LastSeen),
        resume=resumes.reported(gang),
    )
    room = MAX_ARCHIVE_BYTES - len(archived.encode())
    return archived.replace(events=_newest_that_fit(events, room))


def _newest_that_fit(events: Sequence[Event], room: int) -> tuple[Event, ...]:
    for index in reversed(range(len(events))):
        room -= len(events[index].encode()) + len(",")
        if room < 0:
            return tuple(events[index + 1 :])
    return tuple(events)
