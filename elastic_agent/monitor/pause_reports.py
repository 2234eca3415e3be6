"""Samples a seat's processes while training pauses, and reports the pause to the arbiter."""

from elastic_agent.monitor.pause_watch import PauseWatch, Sample
from elastic_agent.monitor.readings import Probes, by_rank
from elastic_agent.monitor.usage import ProcessUsage
from elastic_agent.workers import Snapshots, Workers
from rendezvous.core import rhythm
from rendezvous.member.member import Member
from rendezvous.records.pauses import PastPause, Pause


class PauseReporter:
    """Serves one round. While the workers make progress, nothing is sampled or written."""

    def __init__(
        self,
        member: Member,
        round_: int,
        probes: Probes,
        workers: Workers,
        snapshots: Snapshots | None,
    ) -> None:
        self.watch = PauseWatch()
        self._member, self._round = member, round_
        self._probes, self._workers, self._snapshots = probes, workers, snapshots
        self._pause: Pause | None = None
        self._past_pause: PastPause | None = None

    async def update(self, *, has_joined: bool) -> None:
        """Call this after each `watch.follow`."""
        watch, member = self.watch, self._member
        if watch.is_sample_due(member.job.rhythm):
            if not watch.is_sampling:
                self._probes.meter.reset()
            watch.add(await self._sample())
        pause = watch.pause(member.job.rhythm, self._pause)
        past = watch.past_pause
        if not (past and rhythm.is_worth_reporting(member.job.rhythm, past, member.job.spec.size)):
            past = self._past_pause
        if (pause, past) != (self._pause, self._past_pause):
            self._pause, self._past_pause = pause, past
            member.update_report(self._round, pause=pause, past_pause=past, has_joined=has_joined)

    async def _sample(self) -> Sample | None:
        keepers = self._workers.keepers
        server = self._snapshots.keeper if self._snapshots else None
        usage = await self._probes.meter.measure([*keepers.values(), *([server] if server else [])])
        if usage is None:
            return None
        return Sample(
            readings=by_rank(await self._probes.locate()),
            ranks={rank: usage.processes.get(pid, ProcessUsage()) for rank, pid in keepers.items()},
            snapshot_server=usage.processes.get(server or 0, ProcessUsage()),
            node=usage,
        )
