"""Runs this node's health check, and tells the gang whether the node is fit.

`rendezvous.core.health` decides what follows from a check that fails.
"""

import logging
from collections.abc import Awaitable, Callable

from elastic_agent.diagnosis import signatures
from rendezvous.core import health
from rendezvous.member.member import Member
from rendezvous.util.aio import forever, now, within

log = logging.getLogger(__name__)

SPARE_CHECK_EVERY = 300.0
FAILED_CHECK_EVERY = 3.0


class HealthChecks:
    def __init__(self, member: Member, check: Callable[[], Awaitable[str | None]] | None) -> None:
        """`check` returns why the node is unfit, if it is."""
        self._member, self._check = member, check
        self._failing_from = (0, 0.0)  # the latest order to check, and the first failure since

    def declare_unfit(self, problem: str) -> None:
        """Have the node excluded, for a fault that will not go away by itself."""
        log.error("this node is unfit: %s.", problem)
        if not self._member.exclusion:
            self._update(unfit=problem, is_hardware=True, failing_since=None)

    def note_exclusion(self) -> None:
        """Clear `unfit` once the node is excluded, or a revived node would be excluded again."""
        if self._member.exclusion:
            self._update(unfit=None, failing_since=None, needs_check=True)

    @property
    def was_revived(self) -> bool:
        return self._member.record.health.needs_check and not self._member.exclusion

    async def check_after_revival(self) -> None:
        await self.check()
        self._update(needs_check=False)

    async def check(self) -> None:
        """Run a check that the next round waits for."""
        if self._can_check:
            self._update(checking=True)
            try:
                await self._check_once()
            finally:
                self._update(checking=False)

    async def keep_checking(self) -> None:
        """Check the node while this agent has no workers: when ordered, and at intervals."""
        member = self._member
        while self._can_check:
            pause = FAILED_CHECK_EVERY if self._is_failing else SPARE_CHECK_EVERY
            is_asked = await within(pause, member.changed.until(lambda: self._is_asked))
            if is_asked or self._is_failing or not member.seat:
                await self._check_once()
        await forever()

    def _update(self, **changes: object) -> None:
        self._member.update_record(health=changes)

    @property
    def _is_failing(self) -> bool:
        return self._member.record.health.failing_since is not None

    @property
    def _can_check(self) -> bool:
        is_unfit_for_good = self._member.record.health.unfit and not self._is_failing
        return bool(self._check) and not is_unfit_for_good and not self._member.exclusion

    @property
    def _last_order(self) -> int:
        if (order := self._member.job.search.health_comparison) is None:
            return 0
        return health.last_order(order) if self._is_failing else order.asked

    @property
    def _is_asked(self) -> bool:
        return (self._member.record.health.checked or 0) < self._last_order

    async def _check_once(self) -> None:
        assert self._check
        member, began, order = self._member, self._member.job.changes.serial, self._last_order
        problem = await self._check()
        if not self._can_check:
            return
        if problem is None:
            if self._is_failing:
                log.info("this node's health check passes again.")
            self._update(checked=began, unfit=None, failing_since=None)
            return
        if not self._is_failing or order != self._failing_from[0]:
            self._failing_from = order, now()
        if not self._is_failing:
            log.error("this node is unfit: %s.", problem)
            # A check may test what only this job needs, such as a mount. Other jobs are told only
            # if its output shows that the hardware is broken.
            finding = signatures.find([problem])
            self._update(is_hardware=bool(finding and finding.is_conclusive))
            self._update(unfit=problem, failing_since=member.job.changes.serial)
        is_lasting = now() - self._failing_from[1] >= health.KEEPS_FAILING_FOR
        self._update(checked=began, keeps_failing=is_lasting)
