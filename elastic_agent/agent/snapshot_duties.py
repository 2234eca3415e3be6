"""An agent's duties for its snapshots: list them, save them, and stay while they are needed.

The arbiter makes the decisions, in `rendezvous.core.saving` and `rendezvous.core.handover`.
"""

import asyncio
import logging

from elastic_agent.workers import Snapshots
from rendezvous.core import handover
from rendezvous.member.member import Member
from rendezvous.records.state import HeldState, SaveAnswer, SaveRequest
from rendezvous.util.aio import forever, race, within
from rendezvous.util.text import duration

log = logging.getLogger(__name__)

# A save shows no progress until every agent that takes part has imported torch.
MIN_SAVE_TIMEOUT = 20.0


class SnapshotDuties:
    def __init__(self, member: Member, snapshots: Snapshots | None, stop_grace: float) -> None:
        self._member, self._snapshots = member, snapshots
        self._timeout = max(stop_grace, MIN_SAVE_TIMEOUT)
        self.is_saving = False  # A save that the arbiter has ordered is under way.

    def held(self) -> HeldState | None:
        return self._snapshots.held() if self._snapshots else None

    async def save_before_stop(self, grace: float, deadline: float) -> None:
        """Save the state. Wait while the save makes progress, for `deadline` seconds at most."""
        if self._snapshots is None:
            return
        member = self._member
        is_unordered = member.job.phase == "running"
        saving = self._snapshots.save_before_stop(grace, is_unordered=is_unordered)
        if not await within(deadline, race(saving, self._ask_for_more_time(grace))):
            log.warning("the state was not saved in the %s that remained.", duration(deadline))
        member.update_record(snapshots={"state": self.held()})

    async def serve_requests(self) -> None:
        """Take part in each save that the arbiter orders. Runs until cancelled."""
        member = self._member
        while True:
            await member.changed.until(self._request)
            request = self._request()
            assert request
            is_over = member.changed.until(lambda: self._request() != request)  # noqa: B023
            try:
                await race(self._save(request), is_over)
            finally:
                self.is_saving = False
                member.changed.notify()

    def ask_to_leave(self) -> None:
        """Ask the arbiter for release, if this agent has snapshots. Stop the workers first."""
        member, held = self._member, self.held()
        if held and held.snapshots and not member.job.verdict:
            serial = member.job.changes.serial
            member.update_record(snapshots={"state": held, "asked_to_leave": serial})

    def cancel_leave_request(self) -> None:
        self._member.update_record(snapshots={"asked_to_leave": None})

    @property
    def may_leave(self) -> bool:
        member = self._member
        has_asked = member.record.snapshots.asked_to_leave is not None
        return not has_asked or handover.is_released(member.job, member.record)

    def _request(self) -> SaveRequest | None:
        """Return the open request, if this agent has a part of its snapshot."""
        request, held = self._member.job.state.request, self._member.record.snapshots.state
        if not (request and request.is_open and held and held.progress.has_folder):
            return None
        is_wanted = any(snapshot.version == request.version for snapshot in held.snapshots)
        return request if is_wanted and not self._member.job.verdict else None

    async def _save(self, request: SaveRequest) -> None:
        assert self._snapshots
        member = self._member

        def answer(error: str) -> None:
            self.is_saving = False
            given = SaveAnswer(number=request.number, error=error)
            member.update_record(snapshots={"state": self.held(), "save_answer": given})

        self.is_saving = True
        is_host = request.host == member.record.agent
        try:
            await self._snapshots.save(request, self._timeout, is_host=is_host, on_done=answer)
        except Exception as error:  # The arbiter waits for an answer.
            answer(f"{member.record.node} cannot take part: {error!r}")
            await forever()

    async def _ask_for_more_time(self, grace: float) -> None:
        """Flag the save, or the arbiter would think this agent stuck. `mark_ready` clears that."""
        await asyncio.sleep(grace)
        self._member.update_record(snapshots={"is_saving": True})
        await forever()
