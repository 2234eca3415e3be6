"""Reads the job, asks `core.admission` whether this agent may join, and registers the agent."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import tenacity

from rendezvous.core import admission, node_records
from rendezvous.core.admission import Begin, Join, Observed, Obstacle, Replay, Requeue, Resume
from rendezvous.errors import ExcludedError, UnreachableError, UsageError
from rendezvous.liveness.challenge import answers
from rendezvous.member.archiver import Archiver
from rendezvous.member.member import Member
from rendezvous.records.agents import AgentRecord, Claim, Election
from rendezvous.records.job import Informed, Job
from rendezvous.records.nodes import Exclusion
from rendezvous.records.spec import JobSpec
from rendezvous.store import (
    Change,
    Delete,
    ForeignServerError,
    Put,
    ReadResult,
    RefusedError,
    StoreError,
    retry_until_answered,
)
from rendezvous.util.aio import now, within
from rendezvous.util.text import duration

log = logging.getLogger(__name__)

# How long to wait for another run's agents to leave, on top of the time that their leases last.
OBSTACLE_WAIT = 40.0
POLL_EVERY = 0.25
REFUSAL_WAIT = 3.0
# How long to wait for the embedded etcd of a job that has just ended to give up its port.
OTHER_JOB_WAIT = 60.0
VERDICT_NOTE_WAIT = 3.0

REPLAYED = (
    "NOTHING WAS RUN: this agent started after its submission had ended, so it only repeats that "
    "run's result. To run the job again, pass --rdzv-conf submission=NAME, with a new name, on "
    "every node."
)


class Joining:
    def __init__(
        self,
        member: Member,
        spec: JobSpec,
        connect_timeout: float,
        *,
        starter: str | None,
        even_if_excluded: bool = False,
        find_store: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`find_store` is awaited before each attempt, and may raise `StoreError`."""
        self._member, self._find_store = member, find_store
        self._store, self._keys = member.store, member.keys
        self._spec = spec
        self._connect_timeout = connect_timeout
        self._even_if_excluded = even_if_excluded
        self._logged_problem = ""
        self._archiver = Archiver(self._store, self._keys, member.record)
        node = member.record.node
        self._informed = None if starter is None else self._keys.informed(node, starter)

    async def run(self) -> Job | None:
        """Register the member, or return the job's record if this submission has already ended.

        Raises `UsageError` if the store does not answer, or the job refuses this agent.
        """
        attempt = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(StoreError),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=1),
            stop=lambda state: (state.seconds_since_start or 0) >= self._time_limit(state),
            before_sleep=self._log_first_failure,
            retry_error_callback=_give_up,
        )
        deadline = now() + OBSTACLE_WAIT + min(self._member.lease.seconds, 600)
        while True:
            outcome: Join | Replay | Obstacle | None = await attempt(self._try)
            if isinstance(outcome, Replay):
                return outcome.job
            if isinstance(outcome, Join):
                if outcome.remark:
                    log.warning("job %s: %s.", self._keys.job_id, outcome.remark)
                return None
            if outcome:
                await self._wait_for(outcome, deadline)

    async def note_verdict(self, run: str) -> None:
        """Record that this agent's starter has the verdict, so its next launch is a new run."""
        if self._informed and self._spec.submission:
            note = Put(self._informed, Informed(run=run).encode())
            await within(VERDICT_NOTE_WAIT, retry_until_answered(self._store.write)([note], {}))

    def _log_first_failure(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            limit = duration(self._time_limit(state))
            log.warning("%s. Trying for up to %s.", state.outcome.exception(), limit)

    def _time_limit(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        if isinstance(error, ForeignServerError):
            return min(OTHER_JOB_WAIT, self._connect_timeout) if error.may_pass else 0
        if isinstance(error, RefusedError):
            return min(REFUSAL_WAIT, self._connect_timeout)
        return self._connect_timeout

    async def _try(self) -> Join | Replay | Obstacle | None:
        """Make one attempt to join. Return None if another agent's write got in between."""
        if self._find_store:
            await self._find_store()
        keys, member = self._keys, self._member
        me = member.record
        claims = member.claims(self._spec)
        mine = [keys.member(me.agent), keys.exclusion(me.node), *claims]
        mine += [self._informed] if self._informed else []
        found = await self._store.read(
            keys.job, keys.members, keys.recent, keys.election, keys.archive_lock, *mine, limit=1
        )
        job = found.get(keys.job, Job)
        if job and (registered := found.get(keys.member(me.agent), AgentRecord)):
            member.enter(job, registered)  # An earlier write succeeded, but its answer was lost.
            return Join(job)

        election = found.readable(keys.election, Election)
        informed = found.readable(self._informed, Informed) if self._informed else None
        observed = Observed(
            job=job,
            has_members=bool(found.under(keys.members)),
            is_recent=keys.recent in found.entries,
            arbiter=election.agent if election else None,
            claim=next((found.readable(key, Claim) for key in claims), None),
            may_be_late=bool(self._informed) and not (job and informed and informed.run == job.run),
            time=time.time(),
        )
        outcome = admission.admit(observed, self._spec, me)
        exclusion = found.get(keys.exclusion(me.node), Exclusion)
        if exclusion and not self._even_if_excluded and not isinstance(outcome, Replay):
            raise ExcludedError(exclusion.explained(keys.job_id))
        if not isinstance(outcome, Join):
            return outcome
        register = partial(self._register, outcome, found, claims)
        if not (job and isinstance(outcome, Begin)):
            return outcome if await register() else None
        if not await self._archiver.lock(found):
            await asyncio.sleep(POLL_EVERY)
            return None
        return outcome if await self._archiver.replace_run(job, register) else None

    async def _register(
        self, join: Join, found: ReadResult, claims: dict[str, Claim], extra: Sequence[Change] = ()
    ) -> bool:
        keys, member, job = self._keys, self._member, join.job
        me = member.record.replace(run=job.run, arrival=found.revision, first_round=job.live_round)
        await member.lease.refresh()
        changes: list[Change] = [*extra, Put(keys.member(me.agent), me.encode(), member.lease.id)]
        changes.append(Put(keys.node(me.node), node_records.arrival(me).encode()))
        changes += [Put(key, claim.encode(), member.lease.id) for key, claim in claims.items()]
        if isinstance(join, Begin):
            changes += map(Delete, keys.of_one_run)
        if isinstance(join, Requeue):
            changes += map(Delete, keys.of_one_allocation)
        if isinstance(join, Begin | Resume):
            changes += [Put(keys.job, job.encode()), Delete(keys.election)]
        guards = (keys.job, keys.member(me.agent), *claims)
        if not await self._store.write(changes, {key: found.revision_of(key) for key in guards}):
            return False
        member.enter(job, me)
        return True

    async def _wait_for(self, obstacle: Obstacle, deadline: float) -> None:
        job_id, blocker = self._keys.job_id, obstacle.blocker
        if now() > deadline or (blocker and await answers(self._store, self._keys, blocker)):
            raise UsageError(f"cannot join job {job_id}: {obstacle.problem}. {obstacle.fix}")
        if self._logged_problem != obstacle.problem:
            log.info(
                "cannot join job %s yet: %s. Waiting up to %s for that to change.",
                job_id,
                obstacle.problem,
                duration(round(deadline - now())),
            )
        self._logged_problem = obstacle.problem
        # Poll, because a watch on the members would send each newcomer every agent's changes.
        await asyncio.sleep(POLL_EVERY)


def _give_up(state: tenacity.RetryCallState) -> None:
    error = state.outcome and state.outcome.exception()
    if isinstance(error, ForeignServerError) and error.may_pass:
        raise UnreachableError(f"{error}.")
    if isinstance(error, RefusedError | ForeignServerError):
        raise UsageError(f"{error}.") from error
    raise UnreachableError(
        f"{error}. Check that etcd 3.4 or later is running, that "
        "--rdzv-endpoint names its client port, and that --rdzv-conf protocol= matches it."
    )
