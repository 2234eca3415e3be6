"""`JobClient`: inspect and control a job from outside, through its store."""

import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TypeVar

import tenacity

from elastic_agent.client import ranks, reading, rollback, views
from elastic_agent.client.reading import ELECTION_WAIT, keys_of, read_history, read_view
from elastic_agent.client.views import Json, View
from elastic_agent.reporting.events import event_json
from rendezvous.core import orders, rollbacks, saving
from rendezvous.core.account import ledger
from rendezvous.core.gang import Decision
from rendezvous.core.writes import changes_for
from rendezvous.errors import RecordError, ResilientError, UsageError
from rendezvous.records.agents import AgentRecord, Election
from rendezvous.records.bad_steps import RollbackOrder
from rendezvous.records.faults import Order
from rendezvous.records.job import Event, Job
from rendezvous.records.nodes import Exclusion, SharedExclusion
from rendezvous.store import Delete, Store, StoreError, read_until, retry_until_answered
from rendezvous.util.aio import race, within
from rendezvous.util.text import abridged, counted, duration, printable

log = logging.getLogger(__name__)

T = TypeVar("T")

WRITE_WAIT = 15.0
_LONGEST_REASON = 500
_REVIVED_EVERYWHERE = "node {} may be used again, by any job."
_NO_ETCD = (
    "An embedded etcd ends with its job. A job without etcd, such as one with --standalone, cannot "
    "be reached."
)


class _Forgotten(ResilientError):
    """The job was deleted while an order for it was being written."""


class JobClient:
    """Inspects and controls a job from outside, as the `resilient` commands do.

    The client works on any machine that can reach the job's etcd. For an embedded etcd it also
    needs the job key. `stacks` and `logs` always need that key, and call the agents as well as
    etcd. Every method blocks and opens its own connection, so there is nothing to close. A method
    raises `ResilientError`, which is a `RuntimeError`, if etcd does not answer or if the job or
    node is unknown.

    `mark_dead`, `drain`, `revive`, `restart`, `rollback` and `stop` are orders. Each returns a
    sentence for people that says what it did. Repeating an order is harmless, except that each
    `restart` or `rollback` restarts a running job again. Orders share these arguments:

    - `node` is a node's name, its address, or the id of an agent on it.
    - `reason` is free text for the job's logs and history.
    - `wait` says whether to block until the order has taken effect. `False` returns as soon as the
      order is stored, `True` waits with no limit, and a number waits for that many seconds. If the
      time runs out or the job fails first, the method raises `ResilientError`, and the order stays
      in force.

    Args:
        endpoint: The address of etcd, as in `--rdzv-endpoint`. Separate several with commas.
        job_id: The job's id, as in `--rdzv-id`. `jobs`, `nodes` and `forget_older_than` need no id.
        conf: Connection options, as a string in the form of `--rdzv-conf` or as a mapping.

    Raises:
        UsageError: An argument is invalid.
    """

    def __init__(
        self,
        endpoint: str = "localhost:2379",
        job_id: str | None = None,
        conf: str | Mapping[str, object] = "",
    ) -> None:
        self._settings = reading.command_settings(endpoint, job_id, conf, fallback_id="unnamed")
        self._has_id = bool(job_id)

    def jobs(self) -> list[str]:
        """Return the ids of all jobs in etcd, sorted, including jobs that have ended."""
        return self._call(self._jobs)

    def nodes(self) -> list[Json]:
        """Return the exclusions that jobs share, as `resilient nodes --json` prints them."""
        return self._call(self._nodes)

    def status(self) -> Json:
        """Return the job's current state, as `resilient status --json` prints it."""
        return views.status(self._call(self._view))

    def history(self) -> Json:
        """Return the rounds, events and goodput, as `resilient history --json` prints them."""
        return self._call(self._history)

    def stacks(self, rank: int | None = None) -> Json:
        """Return the ranks' Python stacks, grouped, as `resilient stacks --json` prints them.

        The agents that do not answer are listed under `unanswered`, and raise no error.

        Args:
            rank: Ask for this rank only.

        Raises:
            UsageError: The job has no such rank.
            ResilientError: No round is running, or this machine lacks the job key.
        """

        async def ask(store: Store) -> Json:
            view = await self._view(store)
            wanted = ranks.all_ranks(view) if rank is None else [rank]
            return await ranks.stacks(view, self._settings, wanted)

        return reading.call(self._settings, ask, _NO_ETCD)

    def logs(self, rank: int, lines: int = 20) -> Json:
        """Return the end of a rank's output, as `resilient logs --json` prints it.

        Args:
            rank: The rank, as in the worker's `RANK`.
            lines: The most lines to return of stdout, and of stderr.

        Raises:
            UsageError: The job has no such rank, or `lines` is less than 1.
            ResilientError: The job is no longer live, the rank has not started, its agent does not
                answer, or this machine lacks the job key.
        """

        async def ask(store: Store) -> Json:
            return await ranks.logs(await self._view(store), self._settings, rank, lines)

        return reading.call(self._settings, ask, _NO_ETCD)

    def events(self, after: int = 0, *, follow: bool = True) -> Iterator[Json]:
        """Yield the current run's events in order, in the form that the `notify` command receives.

        Args:
            after: Skip the events whose `number` is this or lower. With 0, start at the oldest
                event that is still kept.
            follow: Keep waiting for new events, even through an etcd outage, until the run has
                ended. With `False`, stop after the events that exist now.
        """
        view = self._call(self._view)
        run, job, events = view.job.run, view.job, view.events
        while job.run == run:
            yield from (event_json(view.job_id, run, e) for e in events if e.number > after)
            after = max(after, job.changes.events)
            if job.verdict or not follow:
                return
            job, events = self._call(lambda store: self._next_events(store, run, after))  # noqa: B023

    def mark_dead(self, node: str, reason: str = "", *, wait: bool | float = False) -> str:
        """Exclude a node and move its seats at once, without waiting for its agents to stop.

        The restart has the cause `node_lost`, and by default counts against the restart budget.
        `wait` lasts until the job is running without the node.
        """
        return self._call(lambda store: self._take_out(store, "mark-dead", node, reason, wait))

    def drain(self, node: str, reason: str = "", *, wait: bool | float = False) -> str:
        """Stop the workers gracefully, exclude a node, and restart the job without that node.

        The restart does not count against the restart budget. If too few spares are ready, the
        method logs a warning, and the job waits for a new agent. `wait` lasts until the job is
        running without the node.
        """
        return self._call(lambda store: self._take_out(store, "drain", node, reason, wait))

    def revive(self, node: str, *, wait: bool | float = False) -> str:
        """Lift a node's exclusion, so that the job can use the node again.

        An exclusion that jobs share is lifted for all of them, and the client needs no `job_id` for
        that. `wait` lasts until an agent on the node has joined the job.
        """
        return self._call(lambda store: self._revive(store, node, wait))

    def restart(self, reason: str = "", *, wait: bool | float = False) -> str:
        """Stop the workers gracefully, and start a new round with the script's current files.

        The restart does not count against the restart budget. `wait` lasts until the new round is
        running. If the files were edited, it lasts until the new code has trained for a few steps.

        Raises:
            ResilientError: The job is no longer live. With `wait`, also if the edited code failed
                and the job was rolled back to the previous code.
        """
        return self._call(lambda store: self._restart(store, _one_line(reason), wait))

    def rollback(
        self,
        step: int,
        skip: tuple[int, int] | None = None,
        reason: str = "",
        *,
        wait: bool | float = False,
    ) -> str:
        """Take the job back to a checkpoint. Newer checkpoints are set aside, and none is deleted.

        The restart does not count against the restart budget. `wait` lasts until the workers have
        restored the step.

        Args:
            step: The step of one of the job's checkpoints.
            skip: The first and the last step whose optimizer updates are to be left out. The first
                step after the checkpoint is `step + 1`.

        Raises:
            UsageError: `step` is not a step, or `skip` is not a range of later steps.
            ResilientError: The job is no longer live, or has no checkpoint of that step. The
                message lists the kept steps. With `wait`, also if the step could not be restored.
        """
        wanted = rollback.order_for(step, skip)
        return self._call(lambda store: self._rollback(store, wanted, _one_line(reason), wait))

    def stop(self, reason: str = "", *, wait: bool | float = False) -> str:
        """Stop the workers gracefully, and end the job. Its agents exit with code 1.

        `wait` lasts until the job has ended. The returned sentence then says which step was reached
        and which step is saved.

        Raises:
            ResilientError: With `wait`, the last save has failed.
        """
        return self._call(lambda store: self._stop(store, _one_line(reason), wait))

    def forget(self) -> str:
        """Delete the job's records and earlier runs from etcd, and return a sentence that says so.

        Exclusions that the job has shared with other jobs are kept.

        Raises:
            ResilientError: The job still has agents. Nothing is deleted.
        """
        return self._call(self._forget)

    def forget_older_than(self, seconds: float) -> list[str]:
        """Delete the records of every job that has been without agents for some time.

        Args:
            seconds: How long a job must have been without agents.

        Returns:
            The ids of the deleted jobs.
        """
        return self._call(lambda store: self._forget_older_than(store, seconds))

    def _call(self, work: Callable[[Store], Awaitable[T]]) -> T:
        return reading.call(self._settings, work)

    async def _jobs(self, store: Store) -> list[str]:
        return await reading.job_ids(store, self._settings.keys)

    async def _view(self, store: Store) -> View:
        keys = self._settings.keys
        if self._has_id and (view := await read_view(store, keys)):
            return view
        others = abridged(await self._jobs(store), most=30) or "no job"
        there = f"Under {keys.all_jobs} this etcd server has these jobs: {others}."
        if not self._has_id:
            raise UsageError(f"name the job with --rdzv-id or PET_RDZV_ID. {there}")
        raise ResilientError(f"there is no job {keys.job_id!r}. {there}")

    async def _history(self, store: Store) -> Json:
        return await read_history(store, self._settings.keys, await self._view(store))

    async def _next_events(self, store: Store, run: str, after: int) -> tuple[Job, list[Event]]:
        keys = self._settings.keys

        def is_news(job: Job | None) -> bool:
            return bool(job and (job.changes.events > after or job.run != run or job.verdict))

        @retry_until_answered
        async def read() -> tuple[Job, list[Event]]:
            found = await read_until(
                store, keys.job, wanted=lambda f: is_news(f.readable(keys.job, Job))
            )
            job = found.get(keys.job, Job)
            assert job
            found = await store.read(keys.events)
            wanted = (keys.event(number + 1) for number in range(after, job.changes.events))
            return job, [event for key in wanted if (event := found.readable(key, Event))]

        return await read()

    async def _order(
        self, store: Store, view: View, decide: Callable[[View], Decision | None]
    ) -> bool:
        """Write `decide`'s decision, deciding again after a conflict. False if it had none."""
        keys, tried = keys_of(self._settings, view.job_id), False

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(StoreError),
            wait=tenacity.wait_random_exponential(multiplier=0.02, max=1),
            stop=tenacity.stop_after_delay(WRITE_WAIT),
            reraise=True,
        )
        async def attempt() -> bool:
            nonlocal tried
            now = await read_view(store, keys) if tried else view
            if now is None:
                raise _Forgotten(f"job {view.job_id} has just been forgotten.")
            if (decision := decide(now)) is None:
                return tried
            tried = True
            changes = changes_for(keys, now.gang, decision, time.time())
            expect = {keys.job: now.roster.revision_of(keys.job)}
            election = now.roster.one(Election)
            arbiter = now.gang.members.get(election.agent) if election else None
            dead = {e.node for e in decision.exclusions if e.order == "mark-dead"}
            # If the arbiter is on that node, end its term now, so that nobody waits for its lease.
            if arbiter and arbiter.node in dead:
                changes.append(Delete(keys.election))
                expect[keys.election] = now.roster.revision_of(keys.election)
            if not await store.write(changes, expect):
                raise StoreError("the job kept changing")
            return True

        return await attempt()

    async def _await(
        self, view: View, wait: bool | float, is_done: Callable[[View], object]
    ) -> str:
        """Wait until `is_done`. Return the job's state as a sentence with a leading space."""
        if wait is False:
            return ""
        seconds, roster = math.inf if wait is True else wait, view.roster
        limit = "without a limit" if wait is True else f"for up to {duration(seconds)}"
        log.info("waiting for the order to take effect, %s.", limit)
        await roster.load()

        def latest() -> View:
            return View(view.job_id, roster.one(Job) or view.job, roster)

        async def until_abandoned() -> None:
            while True:
                await roster.changed.until(lambda: not roster.one(Election))
                elected = roster.changed.until(lambda: roster.one(Election))
                if not await within(4 * ELECTION_WAIT, elected):
                    return

        over = roster.changed.until(lambda: is_done(latest()) or latest().job.verdict)
        in_time = await within(seconds, race(roster.follow(), over, until_abandoned()))
        view = latest()
        if is_done(view) or view.phase == "succeeded":
            return f" Now {view.phase}: {view.job.reason}"
        late = "" if in_time else f" after {duration(seconds)}"
        raise ResilientError(
            f"the order was recorded, but{late} the job is {view.phase}: {view.job.reason}"
        )

    async def _take_out(
        self, store: Store, order: Order, name: str, reason: str, wait: bool | float
    ) -> str:
        view = await self._view(store)
        node, gang = view.node_named(name), view.gang
        seats = sorted(seat.number for seat in gang.seats.values() if seat.node == node)
        spares = [s for s in views.status(view)["spares"] if s["node"] != node]
        is_live = view.is_live
        if is_live and len(spares) < len(seats) and node not in gang.excluded:
            few = {0: "no spare is", 1: "only 1 spare is"}
            ready = few.get(len(spares), f"only {len(spares)} spares are")
            has = f"{printable(node)} has {counted(len(seats), 'seat')}"
            log.warning("%s, and %s ready. The job will wait for a new agent.", has, ready)
        exclusion = Exclusion(node=node, reason=_one_line(reason), order=order)
        if await self._order(store, view, lambda now: orders.take_out(now.gang, exclusion)):
            message = f"node {node} is {'marked dead' if order == 'mark-dead' else 'drained'}."
            message += f" Seats that move: {abridged(seats)}." if seats and is_live else ""
        else:
            message = f"node {node} is already excluded: {gang.excluded[node].why}."

        def has_moved(now: View) -> bool:
            seated = {seat.node for seat in now.gang.seats.values()}
            return now.job.phase == "running" and node not in seated

        return message + await self._await(view, is_live and wait, has_moved)

    async def _revive(self, store: Store, name: str, wait: bool | float) -> str:
        if not name:  # The key of an empty name is the folder of all shared exclusions.
            raise UsageError("the node's name is empty. Give the node to revive.")
        if not self._has_id and await self._revive_everywhere(store, name):
            return _REVIVED_EVERYWHERE.format(name)
        view = await self._view(store)
        # A shared exclusion may name a node that this job has never seen.
        shared = await store.read(self._settings.keys.shared_exclusion(name))
        node = name if shared.entries else view.node_named(name)
        message = f"node {node} is not excluded."
        is_shared = await self._revive_everywhere(store, node)
        if await self._order(store, view, lambda now: orders.revive(now.gang, node)):
            message = f"node {node} may be used again, by any agent that starts there."
        message = _REVIVED_EVERYWHERE.format(node) if is_shared else message
        return message + await self._await(
            view, wait, lambda now: any(m.node == node for m in now.gang.members.values())
        )

    async def _revive_everywhere(self, store: Store, node: str) -> bool:
        """Lift the node's shared exclusion in all jobs. Return False if the node has none."""
        shared = self._settings.keys.shared_exclusion(node)
        if not (await store.read(shared)).entries:
            return False
        # Delete the shared key first, or a job would adopt the exclusion again.
        await store.write([Delete(shared)], {})
        for job_id in await self._jobs(store):
            keys = keys_of(self._settings, job_id)
            own = (await store.read(keys.exclusion(node))).readable(keys.exclusion(node), Exclusion)
            # One job that is unreadable or gone must not leave the node excluded in the others.
            with contextlib.suppress(RecordError, _Forgotten):
                if own and own.is_shared and (view := await read_view(store, keys)):
                    await self._order(store, view, lambda now: orders.revive(now.gang, node))
        return True

    async def _nodes(self, store: Store) -> list[Json]:
        folder = self._settings.keys.shared_exclusions
        found, listed = await store.read(folder), []
        for key in found.under(folder):
            try:
                if exclusion := found.get(key, SharedExclusion):
                    listed.append(exclusion.model_dump(include={"node", "reason", "job", "time"}))
            except RecordError as error:
                log.warning("skipping an unreadable record: %s", error)
        return listed

    async def _forget(self, store: Store) -> str:
        while not (view := await self._view(store)).roster.all(AgentRecord):
            if await self._delete(store, view):
                return f"job {view.job_id} is forgotten."
        # An agent that is still registered would put the job's record back.
        raise ResilientError(
            f"job {view.job_id} still has agents. End it with `resilient stop`, or wait until they "
            "have left. Nothing was changed."
        )

    async def _forget_older_than(self, store: Store, seconds: float) -> list[str]:
        forgotten = []
        for job_id in await self._jobs(store):
            try:
                view = await read_view(store, keys_of(self._settings, job_id))
            except RecordError as error:
                log.warning("skipping job %s: %s", job_id, error)
                continue
            if view and not view.roster.all(AgentRecord):
                now = time.time()
                ended = max([ledger.last_seen(view.gang, now), *(e.time for e in view.events)])
                if now - ended >= seconds and await self._delete(store, view):
                    forgotten.append(job_id)
        return forgotten

    async def _delete(self, store: Store, view: View) -> bool:
        """Delete a job's records and earlier runs. Return False if an agent has come meanwhile."""
        keys = keys_of(self._settings, view.job_id)
        expect = {keys.job: view.roster.revision_of(keys.job)}
        return await store.write([Delete(keys.root), Delete(keys.archive)], expect) is not None

    async def _restart(self, store: Store, reason: str, wait: bool | float) -> str:
        view = await self._view(store)
        round_, live_round = view.job.round, view.job.live_round
        if not view.is_live:
            raise ResilientError(
                f"job {view.job_id} is {view.phase}. To run it again, start agents."
            )
        message = f"no round is running: job {view.job_id} is {view.phase}."
        if await self._order(store, view, lambda now: orders.restart(now.gang, round_, reason)):
            message, live_round = f"round {round_} is being stopped, for a restart.", round_ + 1
        if view.job.code.changed:
            message = f"round {round_} will run the files as they are now."
            live_round = round_

        def has_settled(now: View) -> bool:
            job = now.job
            if job.code.is_outdated or job.code.update or job.round < live_round:
                return False
            if job.phase != "running" and not job.code.changed:
                return False
            for event in now.events:
                if event.type == "update_failed" and event.round >= live_round:
                    detail = event.cause.detail if event.cause else ""
                    raise ResilientError(f"{event.message}\n{detail}".rstrip())
            return job.phase == "running"

        return message + await self._await(view, wait, has_settled)

    async def _rollback(
        self, store: Store, wanted: RollbackOrder, reason: str, wait: bool | float
    ) -> str:
        view = await self._view(store)
        seen, is_first_try = view.job.changes.events, True

        def decide(now: View) -> Decision | None:
            nonlocal is_first_try
            is_written = not is_first_try and rollback.outcome(now, after=seen)
            is_first_try = False
            if is_written or now.job.bad_steps.rollback == wanted:
                return None
            rollback.check(now, wanted)
            return rollbacks.order(now.gang, wanted, reason)

        def has_restored(now: View) -> bool:
            event = rollback.outcome(now, after=seen)
            if event and (event.type, event.step) != ("rolled_back", wanted.step):
                raise ResilientError(event.message)
            return event is not None

        await self._order(store, view, decide)
        skip = (
            ", and will skip the updates of steps {} to {}".format(*wanted.skip)
            if wanted.skip
            else ""
        )
        message = f"job {view.job_id} is rolling back to step {wanted.step}{skip}."
        return message + await self._await(view, wait, has_restored)

    async def _stop(self, store: Store, reason: str, wait: bool | float) -> str:
        view = await self._view(store)
        message = f"job {view.job_id} is already being stopped."
        if view.job.verdict:
            saved = _what_is_saved(view.job) if wait is not False else ""
            return f"job {view.job_id} has already ended: {view.job.reason}{saved}"
        if await self._order(store, view, lambda now: orders.stop(now.gang, reason)):
            message = f"job {view.job_id} is being stopped."
        message += await self._await(view, wait, lambda now: now.job.verdict)
        latest = view.roster.one(Job) or view.job
        return message if wait is False else message + _what_is_saved(latest)


def _what_is_saved(job: Job) -> str:
    """Say what is saved, with a leading space, or return "". Raise if the last save failed."""
    outcome = saving.outcome_text(job)
    if job.state.missed_save:
        raise ResilientError(f"{job.reason} {job.state.missed_save} {outcome}".rstrip())
    return outcome and f" {outcome}"


def _one_line(reason: str) -> str:
    return printable(" ".join(reason.split()))[:_LONGEST_REASON]
