"""The timers that decisions need. Every agent keeps them, so a new arbiter restarts no wait."""

from collections.abc import Set

from rendezvous.core.gang import Timers
from rendezvous.records.job import Job
from rendezvous.util.aio import now

# A newcomer counts nobody as lost for this long, since it may have missed an outage of the store.
NEWCOMER_WAIT = 5.0
# If the store is silent for this share of `node_lost`, other agents' leases may have expired.
OUTAGE_SHARE = 0.75
# A stalled etcd leader can revoke a live agent's lease. The agent has this long to register again.
RETURN_WAIT = 1.0


class Timeline:
    def __init__(self, node_lost: float) -> None:
        self._node_lost = node_lost
        self._stage = (0, 0)
        self._restored = 0
        self._stage_began = now()
        self._first_fault: float | None = None
        self._is_running = False
        self._last_run = (0, 0.0)  # a round, and how long it was seen to run
        self._vanished: Set[str] = frozenset()
        self._last_contact = now()
        self._settled_at = now() + min(node_lost, NEWCOMER_WAIT)

    def saw(self, job: Job) -> None:
        """Call this with every job record that is read, in any order."""
        if job.data_loss.restoring and job.data_loss.restored > self._restored:
            self._restored = job.data_loss.restored
            self.distrust_absences()
        if job.stage <= self._stage:
            return
        if self._is_running:
            self._last_run = (self._stage[0], now() - self._stage_began)
        self._is_running = job.phase == "running"
        self._stage, self._stage_began, self._first_fault = job.stage, now(), None

    def saw_fault(self) -> None:
        if self._first_fault is None:
            self._first_fault = now()

    def saw_vanished(self, agents: Set[str]) -> None:
        if agents - self._vanished:
            self._settled_at = max(self._settled_at, now() + RETURN_WAIT)
        self._vanished = agents

    def reached_store(self, *, lease_held: bool) -> None:
        if self._cut_off or not lease_held:
            self.distrust_absences()
        self._last_contact = now()

    def distrust_absences(self) -> None:
        """Give absent agents time to return, as a store outage may have ended their leases."""
        self._settled_at = now() + self._node_lost

    def lasted(self, round_: int) -> float:
        return self._last_run[1] if self._last_run[0] == round_ else 0.0

    @property
    def timers(self) -> Timers:
        return Timers(
            phase=now() - self._stage_began,
            first_fault=0.0 if self._first_fault is None else now() - self._first_fault,
            settling=self._node_lost if self._cut_off else max(0.0, self._settled_at - now()),
        )

    @property
    def _cut_off(self) -> bool:
        return now() - self._last_contact > OUTAGE_SHARE * self._node_lost
