"""A decoded copy of all of a job's records. Only the arbiter and commands read them all."""

import logging
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any, TypeVar

from rendezvous.core.gang import Gang
from rendezvous.errors import RecordError
from rendezvous.keys import Keys
from rendezvous.records import agents, nodes
from rendezvous.records.account import LastSeen
from rendezvous.records.base import Record
from rendezvous.records.job import Delivered, Event, Job, WaitReason
from rendezvous.store import Entry, Store, retry_until_answered
from rendezvous.util.aio import Condition

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)


class Roster:
    def __init__(self, store: Store, keys: Keys, *, shares_exclusions: bool = False) -> None:
        self._store, self._keys = store, keys
        self._folders = [keys.root, keys.shared_exclusions] if shares_exclusions else [keys.root]
        self._kinds: dict[str, type[Record]] = {
            keys.job: Job,
            keys.election: agents.Election,
            keys.wait_reason: WaitReason,
            keys.delivered: Delivered,
            keys.oom_query: agents.OomQuery,
            keys.membership: agents.Membership,
            keys.takeover: agents.Takeover,
            keys.last_seen: LastSeen,
            keys.members: agents.AgentRecord,
            keys.nodes: nodes.NodeRecord,
            keys.seats: agents.Seat,
            keys.reports: agents.Report,
            keys.challenges: agents.Challenge,
            keys.exclusions: nodes.Exclusion,
            keys.shared_exclusions: nodes.SharedExclusion,
            keys.events: Event,
            keys.all_progress: agents.RoundProgress,
            keys.requests: nodes.Request,
            keys.all_partners: nodes.Partners,
            keys.provider_problem: nodes.ProviderProblem,
        }
        self._records: dict[type[Record], dict[str, Any]] = {k: {} for k in self._kinds.values()}
        self._revisions: dict[str, int] = {}
        self.revision = 0
        # Counts the updates. `revision` cannot, because it goes down when etcd loses data.
        self.batches = 0
        self.unreadable: dict[str, RecordError] = {}  # by key
        self.changed = Condition()

    def all(self, kind: type[R]) -> dict[str, R]:
        """The records of one kind by name, the earliest written first."""
        return self._records[kind]

    def one(self, kind: type[R]) -> R | None:
        return next(iter(self.all(kind).values()), None)

    def revision_of(self, key: str) -> int:
        return self._revisions.get(key, 0)

    def gang(self, job: Job) -> Gang:
        """Return a view that shares this roster's dictionaries, valid until the caller awaits."""
        takeover = self.one(agents.Takeover)
        members, reports = self.all(agents.AgentRecord), self.all(agents.Report)
        progress = self.all(agents.RoundProgress)
        evicted = {a for a, challenge in self.all(agents.Challenge).items() if challenge.failed}
        if takeover and takeover.lost_seat:
            evicted.add(takeover.lost_seat.agent)
        return Gang(
            job=job,
            members={a: member for a, member in members.items() if member.run == job.run},
            seats=self.all(agents.Seat),
            reports={a: report for a, report in reports.items() if report.run == job.run},
            evicted=evicted,
            excluded=self.all(nodes.Exclusion),
            shared=self.all(nodes.SharedExclusion),
            requests=self.all(nodes.Request),
            partners=self.all(nodes.Partners),
            provider_fails=bool(self.all(nodes.ProviderProblem)),
            progress=progress.get(self._keys.split(self._keys.round_progress(job.round))[1]),
            takeover=takeover,
            oom_query=self.one(agents.OomQuery),
            nodes=self.all(nodes.NodeRecord),
            last_seen=self.one(LastSeen),
            events=self.all(Event).values(),
            all_progress=progress,
        )

    async def load(self) -> None:
        found = await self._store.read(*self._folders)
        self._revisions.clear()
        self.unreadable.clear()
        for records in self._records.values():
            records.clear()
        self._update(sorted(found.entries.values(), key=lambda e: e.revision), found.revision)

    @retry_until_answered
    async def follow(self) -> None:
        """Keep up with the store until cancelled."""
        await self.load()
        async with aclosing(self._store.watch(*self._folders, after=self.revision)) as changes:
            async for entries in changes:
                self._update(entries, entries[-1].revision)

    def _update(self, entries: Iterable[Entry], revision: int) -> None:
        for entry in entries:
            folder, name = self._keys.split(entry.key)
            if kind := self._kinds.get(entry.key) or self._kinds.get(folder):
                self._records[kind].pop(name, None)
                self._revisions.pop(entry.key, None)
                self.unreadable.pop(entry.key, None)
                if entry.value is not None:
                    self._revisions[entry.key] = entry.revision
                    self._decode(kind, name, entry.key, entry.value)
        self.revision = revision
        self.batches += 1
        self.changed.notify()

    def _decode(self, kind: type[Record], name: str, key: str, value: bytes) -> None:
        try:
            self._records[kind][name] = kind.decode(key, value)
        except RecordError as error:
            self.unreadable[key] = error
            log.warning("skipping an unreadable record: %s", error)
