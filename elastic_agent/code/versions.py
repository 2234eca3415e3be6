"""Holds the versions of the user's code that the job may run, and publishes which it has."""

import logging
import math
from dataclasses import replace

from elastic_agent.code import CodeAccess, Files
from rendezvous.core.code import MAX_WRITTEN
from rendezvous.member.member import Member
from rendezvous.records.base import Endpoint
from rendezvous.records.code import CodeDigests, CodeOrigin, CodeVersion, HeldCode
from rendezvous.records.job import Job
from rendezvous.util.aio import now, within

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5
# A hung file system must not keep an agent from reporting that it is ready.
DISK_WAIT = 5.0
# The time for the arbiter to name another server, once the last one counts as lost.
NEW_SERVER_WAIT = 5.0


class CodeVersions:
    def __init__(self, member: Member, access: CodeAccess) -> None:
        self._member, self._access = member, access
        self._versions: dict[int, Files] = {}  # by the round in which each was read
        self._same_as: dict[int, int] = {}  # maps an unedited version to the first identical one
        self._written: dict[str, None] = {}
        self._changed: list[str] = []
        self._modules = 0  # the origin's module count when this agent last fetched the code
        self._failing_since: dict[Endpoint | None, float] = {}  # by server, until a fetch succeeds
        self._for_requeue: Files | None = None
        member.update_record(code=HeldCode(port=access.port))

    @property
    def current(self) -> Files | None:
        version = self._member.job.code.current
        return self._versions.get(version.round) if version else None

    @property
    def written(self) -> set[str]:
        return {*self._written, *self._member.job.code.written}

    async def begin_round(self, job: Job) -> tuple[int, dict[str, str]]:
        """Return a version number, which changes only with an edit, and the workers' variables."""
        assert job.code.current, "a running round has a version"
        number, update = job.code.current.round, job.code.update
        if number not in self._versions:
            await self._read(number, update.previous.round if update else None)
        self._collect_notes()
        self._publish()
        files = self._versions[number]
        variables = await self._access.show(files, is_first_round=number == job.round)
        return self._same_as.get(number, number), variables

    async def check(self) -> None:
        """Report changed files. Call this before the agent says that it is ready for a round."""
        self._collect_notes()
        await within(DISK_WAIT, self._compare())
        self._publish()

    async def run(self) -> None:
        """Follow the job's record and the workers' notes, until cancelled."""
        member = self._member
        while True:
            seen = member.job.code, member.job.stage
            await self._catch_up(member.job)
            is_settled = self.current is not None and not (self._changed or self._failing_since)
            is_idle_spare = member.job.phase == "running" and not member.seat and is_settled
            job_changed = member.changed.until(lambda: (member.job.code, member.job.stage) != seen)  # noqa: B023
            await within(math.inf if is_idle_spare else POLL_INTERVAL, job_changed)

    async def _read(self, number: int, previous: int | None) -> None:
        before = self._versions.get(previous or 0)
        also = before.source.names if before else ()
        files = await self._access.read(also=also, is_launch=previous is None)
        if before and previous and self._kept_of(files) == self._kept_of(before):
            self._same_as[number] = self._same_as.get(previous, previous)
        self._versions[number], self._changed, self._modules = files, [], 0

    def _kept_of(self, files: Files) -> dict[str, object]:
        source, config = files.source, files.configuration
        kept = {**source.contents, **source.watched, **config.contents, **config.watched}
        return {name: kept[name] for name in kept.keys() - self.written}

    async def _catch_up(self, job: Job) -> None:
        version, update = job.code.current, job.code.update
        needed = {one.round for one in (version, update and update.previous) if one}
        for number in self._versions.keys() - needed:
            del self._versions[number]
        self._collect_notes()
        origin = version and version.origin_of(self._member.record.task)
        if version and origin and self._is_behind(origin):
            await self._obtain(job, version, origin)
            await self._compare()
        else:
            self._failing_since.clear()
            if job.phase != "running" or self._changed:
                await self._compare()
        self._publish()
        seat, files = self._member.seat, self.current
        is_agreed = origin and origin.digests.source and not update
        if seat and not seat.role_index and is_agreed and files and files is not self._for_requeue:
            self._for_requeue = files
            await self._access.keep_for_requeue(files)

    def _is_behind(self, origin: CodeOrigin) -> bool:
        if self.current is None:
            return True
        return not self._member.seat and self._held_modules() < origin.modules

    async def _obtain(self, job: Job, version: CodeVersion, origin: CodeOrigin) -> None:
        """Fetch the files. If no agent has them, use the working copy, provided it is unedited."""
        offered = await self._access.fetch(origin.server, job.run) if origin.server else {}
        previous = job.code.update.previous if job.code.update else None
        for one in (version, previous):
            wanted = one and one.origin_of(origin.task)
            if one and wanted and one.round in offered:
                await self._adopt(one.round, offered[one.round], wanted.digests)
        if version.round not in self._versions:
            own = await self._access.read()
            if self._differs(own, origin.digests):
                launched = job.account.launched if job.account else 0.0
                self._changed = await self._access.changed_since(own, launched)
                return
            self._versions[version.round] = own
        if version.round in offered or self._gives_up_on(origin):
            self._modules = origin.modules
            self._failing_since.clear()

    def _gives_up_on(self, origin: CodeOrigin) -> bool:
        """Whether to do without the server's copies of the modules that were imported late.

        These have no digest to compare with. So wait until a dead server would have been replaced,
        and give up only on one that is alive and out of this agent's reach.
        """
        if self._held_modules() >= origin.modules:
            return True
        timing = self._member.timing
        waited = now() - self._failing_since.setdefault(origin.server, now())
        if waited < timing.node_lost + timing.beyond_node_lost + NEW_SERVER_WAIT:
            return False
        log.warning(
            "this agent cannot fetch the job's dynamically imported modules from %s. Its workers "
            "will read those from this node's disk, with any edits made since the launch.",
            origin.server.address if origin.server else "another agent",
        )
        return True

    async def _adopt(self, number: int, files: Files, agreed: CodeDigests) -> None:
        """Take a fetched version. Where the seats differed at launch, use this node's files."""
        if not (agreed.source and agreed.configuration):
            own = self._versions.get(number) or await self._access.read()
            source = files.source if agreed.source else own.source
            configuration = files.configuration if agreed.configuration else own.configuration
            files = Files(source, configuration, files.read_at)
        self._versions[number] = files

    def _differs(self, own: Files, wanted: CodeDigests) -> bool:
        parts = (own.source, wanted.source), (own.configuration, wanted.configuration)
        return any(
            digest not in ("", part.digest) and self.written.isdisjoint(part.names)
            for part, digest in parts
        )

    def _collect_notes(self) -> None:
        news, version = self._access.news(self.written), self._member.job.code.current
        self._written |= dict.fromkeys(news.written)
        if version and (files := self.current) and news.used.names - files.source.names:
            contents = {**news.used.contents, **files.source.contents}
            watched = {**news.used.watched, **files.source.watched}
            source = replace(files.source, contents=contents, watched=watched)
            self._versions[version.round] = replace(files, source=source)

    async def _compare(self) -> None:
        if files := self.current:
            changed = await self._access.unhideable_changes(files)
            if files is self.current:
                self._changed = [name for name in changed if name not in self.written]

    def _held_modules(self) -> int:
        return max(self._modules, len(self.current.source.names)) if self.current else 0

    def _publish(self) -> None:
        member, files, version = self._member, self.current, self._member.job.code.current
        self._access.offer(dict(self._versions), files, member.job.run)
        held = HeldCode(
            port=self._access.port,
            versions=tuple(sorted(self._versions)),
            modules=self._held_modules(),
            is_edited=bool(version and version.round not in self._same_as),
            written=tuple(self._written)[:MAX_WRITTEN],
            changed=tuple(self._changed)[:MAX_WRITTEN],
        )
        if files:
            source, configuration = files.source.digest, files.configuration.digest
            held = held.replace(digests=CodeDigests(source=source, configuration=configuration))
        if held != member.record.code:
            member.update_record(code=held)
