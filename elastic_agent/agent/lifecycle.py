"""The steps around the agent's main loop: joining, and what must be finished before it exits."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from elastic_agent.agent.agent import Agent, Misfit, Outcome, Recreate, Signalled
from elastic_agent.platforms.plain import ExitContext, Platform
from rendezvous.core import replacements
from rendezvous.member.member import Member
from rendezvous.participant import Participant
from rendezvous.records.job import Delivered, Event, Job, Verdict
from rendezvous.records.nodes import Request
from rendezvous.store import ReadResult, StoreError, read_until
from rendezvous.util.aio import forever, race, within
from rendezvous.util.optional import optional, warning_on_failure

# How long agents wait for `notify` to get the last events: after the verdict, and when the arbiter
# leaves a job that goes on.
LAST_EVENTS_WAIT = 30.0
LEAVER_EVENTS_WAIT = 3.0
# An agent that must exit waits this long for the provider to act. Otherwise its scheduler could
# re-create it on the same node.
PROVIDER_WAIT = 30.0
CLEAN_UP_WAIT = 5.0
REPORTED_EVENTS = 64

# A background task that runs from when the agent has joined until it is cancelled.
OptionalTask = Callable[[Member], Awaitable[None]]


@dataclass(frozen=True)
class AgentResult:
    outcome: Outcome
    job: Job | None = None  # None if the agent never joined
    events: tuple[Event, ...] = ()  # the job's last events, for the final report
    is_replay: bool = False  # the run had ended before this agent came
    rejoins: bool = False  # the job is not where this agent left it: see `Member.displaced`
    exit_context: ExitContext | None = None  # None unless it stayed a member of the current run


class Lifecycle:
    def __init__(
        self,
        participant: Participant,
        agent: Agent,
        platform: Platform,
        optional_tasks: Mapping[str, OptionalTask],
        *,
        notifies: bool,
        has_provider: bool,
    ) -> None:
        """Each key of `optional_tasks` names its task in the warning if that task fails."""
        self.agent, self.member = agent, participant.member
        self._participant, self._optional_tasks = participant, optional_tasks
        self._notifies, self._has_provider, self._platform = notifies, has_provider, platform

    async def run(self) -> AgentResult:
        try:
            if replayed := await race(self._participant.join(), self._signalled()):
                assert replayed.verdict
                events = await self._last_events(replayed)
                return AgentResult(replayed.verdict, replayed, events, is_replay=True)
            if self.agent.departure.signal:
                return AgentResult(Signalled(self.agent.departure.signal))
            background: list[Awaitable[Any]] = [
                self._participant.run(),
                self._remove_stuck_agents(),
                *(optional(what, task(self.member)) for what, task in self._optional_tasks.items()),
            ]
            result: AgentResult = await race(self._run_agent(), *background)
            return result
        finally:
            await self._participant.leave()

    async def _signalled(self) -> None:
        await self.member.changed.until(lambda: self.agent.departure.signal)

    async def _remove_stuck_agents(self) -> None:
        """Remove stuck agents while etcd is lost, as its host may be one and no arbiter can act."""
        failover = self._participant.failover
        while self._platform.tracks_agents and failover:
            await failover.until_stranded()
            with warning_on_failure("removing the agents of dead nodes"):
                await self._platform.remove_stuck_agents()
        await forever()

    async def _run_agent(self) -> AgentResult:
        outcome = await self.agent.run()
        member = self.member
        if member.superseded:
            rejoins = member.displaced and not self.agent.departure.signal
            return AgentResult(outcome, member.job, rejoins=rejoins)
        job, was_arbiter, departure = member.job, member.is_arbiter, self.agent.departure
        result = await self._finish(outcome)
        exit_context = ExitContext(
            verdict=job.verdict,
            end=job.shutdown.allocation_end or (None if job.verdict else departure.allocation_end),
            exclusions=member.exclusions,
            was_arbiter=was_arbiter,
            was_signalled=departure.was_signalled,
            began_at_step_0=job.state.first_step == 0,
        )
        return replace(result, exit_context=exit_context)

    async def _finish(self, outcome: Outcome) -> AgentResult:
        member = self.member
        if not isinstance(outcome, Verdict):
            if self._has_provider and not isinstance(outcome, Signalled | Misfit):
                name = replacements.ALL if isinstance(outcome, Recreate) else member.record.agent
                await race(within(PROVIDER_WAIT, self._request_served(name)), self._signalled())
            if member.is_arbiter:
                await within(LEAVER_EVENTS_WAIT, self._events_delivered())
            return AgentResult(outcome, member.job)
        if self._platform.tracks_agents and member.is_arbiter:
            with warning_on_failure("cleaning up after the job"):
                await within(CLEAN_UP_WAIT, self._platform.clean_up())
        # Every agent stays, so that there is always one left to take over as arbiter.
        signalled = member.changed.until(lambda: self.agent.departure.was_signalled)
        await race(within(LAST_EVENTS_WAIT, self._events_delivered()), signalled)
        return AgentResult(outcome, member.job, await self._last_events(member.job))

    async def _events_delivered(self) -> None:
        member, key = self.member, self.member.keys.delivered

        def is_done(found: ReadResult) -> bool:
            delivered = found.readable(key, Delivered) or Delivered(events=0)
            return delivered.events >= member.job.changes.events

        if self._notifies:
            await read_until(member.store, key, wanted=is_done)

    async def _request_served(self, name: str) -> None:
        store, keys = self.member.store, self.member.keys

        def is_over(found: ReadResult) -> bool:
            request = found.readable(keys.request(name), Request)
            return bool(request and request.done) or keys.provider_problem in found.entries

        await read_until(store, keys.request(name), keys.provider_problem, wanted=is_over)

    async def _last_events(self, job: Job) -> tuple[Event, ...]:
        member = self.member
        numbers = range(1, job.changes.events + 1)[-REPORTED_EVENTS:]
        keys = [member.keys.event(number) for number in numbers]
        with contextlib.suppress(StoreError):
            found = await member.store.read(*keys)
            return tuple(event for key in keys if (event := found.readable(key, Event)))
        return ()
