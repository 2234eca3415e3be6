"""Runs the agent's child processes that serve and save a seat's snapshots.

Nothing is allocated or started until some worker of the job connects, so a script without a `State`
pays nothing. The children are `server` and `between_rounds` in `runtime.snapshot_server`.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial

from elastic_agent.meeting_server import serving_meeting
from elastic_agent.process.threads import in_thread
from elastic_agent.runtime.checkpoints.claim import Claim
from elastic_agent.runtime.snapshot_server import between_rounds, server
from elastic_agent.runtime.snapshot_server.saves import SaveOrder
from elastic_agent.runtime.snapshots.memory import amount
from elastic_agent.workers import Assignment, WorkerExit
from elastic_agent.workers.snapshot_child import (
    SnapshotMemory,
    cancel,
    hang_up_on_callers,
    outcome_of_save,
    readable,
    snapshot_child,
)
from elastic_agent.workers.snapshot_round import SnapshotRound, one_line, without_server
from elastic_agent.workers.snapshot_standby import RankGpus, Standby
from elastic_agent.workers.state_log import StateLog
from rendezvous.agent_port import AgentPort
from rendezvous.member.member import Member
from rendezvous.records.state import BufferSizes, HeldState, SaveRequest, StateProgress
from rendezvous.settings import Settings
from rendezvous.util.aio import Condition, forever, now, race, within
from rendezvous.util.text import duration, printable

log = logging.getLogger(__name__)

# In a planned stop, workers wait in `commit` until this long after the stop signal. A worker with
# no handler for the signal must have died by then, or it would begin a step that is lost.
RELEASE_AFTER = 0.5
# A snapshot server that sends no heartbeat for this long is killed, which restarts the round.
FROZEN_AFTER = 25.0
# A child that serves only peers is started again this long after its death.
_RESTART_AFTER = 5.0


class SnapshotServerProcess:
    def __init__(
        self,
        per_seat: int,
        settings: Settings,
        last_save_wait: float | None = None,
        find_gpus: Callable[[], list[str]] = list,
    ) -> None:
        """An exited rank's last save waits `last_save_wait` seconds for the other ranks to exit."""
        self._per_seat, self._last_save_wait = per_seat, last_save_wait
        self._key, self._ports = settings.key, settings.ports
        self.agent_port: AgentPort | None = None  # where several agents meet for a save
        self._memory: SnapshotMemory | None = None
        # Not the same as having a child: any local user can get one started, just by connecting.
        self._has_state = False
        self._log = StateLog()
        self._save_order: SaveOrder | None = None  # the latest that a worker has given
        self._round: SnapshotRound | None = None
        self._serving: asyncio.Task[None] | None = None
        self._next: Standby | None = None  # for the next round
        self._gpus = RankGpus(find_gpus)
        self._claims: dict[str, Claim] = {}  # on the job's checkpoint folders
        self._logged_size = 0
        self._logged_exposure: tuple[int, str] | None = None
        self._changed = Condition()

    @property
    def reached(self) -> int:
        """The last step that a worker has committed in this round."""
        return self._memory.last_step() if self._memory else 0

    @property
    def keeper(self) -> int | None:
        return self._round.child.process.keeper if self._round and self._round.child else None

    def begin_round(self, assignment: Assignment) -> str:
        """Return the address at which the round's workers reach the snapshot server."""
        last = self._round.assignment if self._round and self.reached else None
        if last and (last.seat, last.restarts + 1) == (assignment.seat, assignment.restarts):
            # This agent's snapshots are the newer ones.
            assignment = replace(assignment, sources=())
        if self._memory:
            os.ftruncate(self._memory.steps, 0)
        standby, self._next = self._next or Standby(), None
        self._round = SnapshotRound(assignment)
        self._has_state |= bool(assignment.reached)
        self._log.begin_round(assignment.restarts + 1)
        serving = self._serve_in_background(self._serve_round(self._round, standby))
        serving.add_done_callback(lambda _: standby.abandon())
        return standby.address

    async def prepare_as_spare(self, silence_limit: float, member: Member) -> None:
        """Until this agent's first round, keep its buffers as large as the job's."""
        known = BufferSizes()

        def is_due() -> bool:
            is_spare = member.job.phase == "running" and not (member.seat or member.exclusion)
            return is_spare and member.job.state.buffer_sizes != known

        while True:
            await member.changed.until(is_due)
            if self._round:
                return
            known = member.job.state.buffer_sizes
            allocating = self._start_next(silence_limit).allocate(
                self._own_memory(), known, self._gpus
            )
            await race(allocating, self._changed.until(lambda: self._round))

    def after_last_save(
        self, worker_exit: WorkerExit, pass_on: Callable[[WorkerExit], None]
    ) -> None:
        """Report a worker's exit. If the worker exited 0, first wait for its last save."""
        round_ = self._round
        if self._memory and self._log.progress.first_step is not None:
            committed = self._memory.step_of(worker_exit.local_rank)
            worker_exit = replace(worker_exit, committed=committed)
        if round_:
            round_.after_last_save(worker_exit, pass_on, self._last_save_wait)
        else:
            pass_on(worker_exit)

    def held(self) -> HeldState | None:
        if not (self._round and (memory := self._memory)):
            return None
        return HeldState(
            snapshots=memory.whole_seats(self._log.state_number),
            progress=self._log.progress,
            has_unfinished_save=self._log.has_unfinished_save,
        )

    def progress(self, collectives: int) -> StateProgress | None:
        if self._memory is None:
            return None
        self._log.check_for_stall(self.reached, collectives, now())
        return self._log.progress

    async def save_before_stop(self, timeout: float, *, is_unordered: bool) -> None:
        round_ = self._round
        if not (round_ and round_.child):
            return
        if is_unordered and not self._log.progress.has_folder:
            return  # With no folder and no arbiter, nobody could keep a last snapshot.
        round_.is_stopping, round_.progressed_at = True, now()
        round_.order("stop", timeout, is_unordered)
        while not round_.has_stopped and round_.child:
            if not await within(round_.progressed_at + timeout - now(), self._changed.next()):
                log.warning("the save has made no progress for %s.", duration(timeout))
                return

    async def save(
        self, request: SaveRequest, timeout: float, *, is_host: bool, on_done: Callable[[str], None]
    ) -> None:
        memory, round_, order = self._memory, self._round, self._save_order
        assert memory and round_ and order, "the agent has said that it has a snapshot and a folder"
        # Replace the round's server, so that no earlier save writes beside this one.
        if round_.child:
            self._serve_in_background(self._serve_peers(round_.assignment))
        session = f"{round_.assignment.run}-{request.number}"
        secret, port = self._key.derive("save", session), self.agent_port
        setup = between_rounds.Setup(
            version=request.version,
            session=session,
            size=order.size,
            folder=order.folder,
            keep=order.keep,
            keep_every=order.keep_every,
            run=order.run,
            meeting=(request.store.address, request.store.port, session, secret) if port else None,
            buffers=memory.buffers,
        )
        log.info("saving step %d in %s.", request.step, order.folder)
        began, limit = now(), round_.assignment.silence_limit
        async with contextlib.AsyncExitStack() as stack:
            if port and is_host:
                stack.enter_context(serving_meeting(port, session, secret))
            starting = snapshot_child(between_rounds.__name__, memory.files, limit)
            child = await stack.enter_async_context(starting)
            child.send(*setup)
            is_published, error = await outcome_of_save(child, timeout)
            if is_published:
                self._log.note_checkpoint(request.step, now() - began, request.round - 1)
            on_done(one_line(error))
            await forever()

    def end_round(self) -> None:
        """Call this when the workers are signalled. It ends every wait for a last save."""
        if round_ := self._round:
            if round_.is_stopping:
                asyncio.get_running_loop().call_later(RELEASE_AFTER, round_.order, "release")
            round_.is_stopping = round_.has_stopped = True
            round_.pass_on_exits(partial(replace, stopped=True))
            self._changed.notify()

    async def report(self, member: Member) -> None:
        """Keep publishing the snapshot server's port, and what the workers report through it."""
        while True:
            memory = self._memory if self._has_state else None
            port = memory.for_peers.getsockname()[1] if memory else 0
            if port != member.record.snapshots.snapshot_port:
                member.update_record(snapshots={"snapshot_port": port})
            round_, number = self._round, member.job.round
            if round_ and round_.news and round_.assignment.restarts + 1 == number:
                member.update_report(number, **round_.news)
            await self._changed.next()

    async def close(self) -> None:
        """Stop the child, and free the snapshots."""
        await cancel(self._serving)
        if self._next:
            await self._next.close()
        while self._claims:
            await in_thread(self._claims.popitem()[1].release)
        if self._memory:
            self._memory.close()
        self._memory = self._round = self._serving = self._save_order = self._next = None
        self._log, self._has_state = StateLog(), False

    def _own_memory(self) -> SnapshotMemory:
        self._memory = self._memory or SnapshotMemory(self._per_seat, self._ports)
        return self._memory

    def _start_next(self, silence_limit: float) -> Standby:
        self._next = self._next or Standby()
        self._next.start_early(self._own_memory(), silence_limit)
        return self._next

    def _serve_in_background(self, serving: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Start `serving` once the last child is gone, so that two never write to one buffer."""
        earlier = self._serving

        async def take_over() -> None:
            await cancel(earlier)
            await serving

        self._serving = asyncio.create_task(take_over())
        self._serving.add_done_callback(lambda _: serving.close())
        return self._serving

    async def _serve_round(self, round_: SnapshotRound, standby: Standby) -> None:
        if not (self._memory or round_.assignment.reached):
            await readable(standby.listener)
        why = await self._run_child(round_, standby)
        log.warning("the snapshot server has ended (%s). The snapshots are still there.", why)
        round_.pass_on_exits(without_server)
        self._changed.notify()
        await race(hang_up_on_callers(standby.listener), self._serve_peers(round_.assignment))

    async def _serve_peers(self, assignment: Assignment) -> None:
        """Let other nodes fetch the snapshots for as long as this agent lives."""
        while True:
            await self._run_child(SnapshotRound(assignment), None)
            await asyncio.sleep(_RESTART_AFTER)

    async def _run_child(self, round_: SnapshotRound, standby: Standby | None) -> str:
        """Run a snapshot server until it dies or freezes, and return the reason.

        Without `standby`, the server answers only other nodes.
        """
        assignment = round_.assignment
        try:
            memory, limit = self._own_memory(), assignment.silence_limit
            self._changed.notify()
            setup = server.Setup(
                run=assignment.run,
                seat=assignment.seat,
                secret=self._key.derive("snapshots", assignment.job_id, assignment.run),
                local_address=standby.address if standby else "",
                address=assignment.address,
                failure_domain=assignment.failure_domain,
                shared_node=assignment.shared_node,
                former_servers=[(one.address, one.port) for one in assignment.sources],
                reached=assignment.reached,
                resume_rules=assignment.resume_rules.model_dump(),
                step_rules=assignment.step_rules.model_dump(),
                for_workers=standby.listener.fileno() if standby else None,
                for_peers=memory.for_peers.fileno(),
                steps=memory.steps,
                fingerprints=memory.fingerprints,
                buffers=memory.buffers,
            )
            if standby:
                running = standby.running(memory, limit)
            else:
                running = snapshot_child(server.__name__, [setup.for_peers, *memory.files], limit)
            async with running as child:
                round_.child = child
                child.send("setup", *setup)
                if standby and assignment.sources:
                    self._gpus.when_known(partial(child.send, "prefetch"))
                while message := await child.receive(FROZEN_AFTER):
                    self._update(round_, message)
                return child.why_ended
        except TimeoutError:
            return f"it was killed, as it had been frozen for {duration(FROZEN_AFTER)}"
        except OSError as error:
            return str(error)
        finally:
            round_.child = None

    def _update(self, round_: SnapshotRound, message: list[object]) -> None:
        match message:
            case ["alive"]:
                return
            case ["state", int(number)]:
                self._log.begin_state(number)
                self._has_state = True
            case ["folder", int(rank), list(fields)]:
                self._save_order = order = SaveOrder._make(fields)
                self._log.note_folder(order.saved)
                if not order.only_in_a_stop:
                    round_.saving.add(rank)
            case ["snapshot", int(step)]:
                self._log.note_snapshot(step, now())
                self._log.note_buffer_sizes(self._own_memory().sizes())
                if self._log.progress.is_restored:  # Any earlier, it would slow the restart.
                    with contextlib.suppress(OSError):
                        self._start_next(round_.assignment.silence_limit)
            case ["saving"]:
                self._log.has_unfinished_save = True
            case ["saved", int(step), float(seconds)]:
                self._log.note_checkpoint(step, seconds)
                if round_.is_stopping:
                    log.info("step %d is saved.", step)
            case ["grown", int(size)] if size > 1.1 * self._logged_size + (64 << 20):
                self._logged_size = size
                log.info("snapshots now take %s of this node's memory.", amount(size))
            case ["exposed", int(seats), str(domain)] if (seats, domain) != self._logged_exposure:
                self._logged_exposure = seats, domain
                log.info(
                    "failure domain %s has more than half of the seats, so the replicas of %d of "
                    "%d seats stay in it. If it is lost, the job needs a checkpoint.",
                    printable(domain),
                    seats,
                    round_.assignment.size,
                )
            case ["no saver", _] if round_.has_stopped:
                return  # The round's store had gone before the child could connect to it.
            case ["failed save" | "no saver", str(text)]:
                round_.note_failed_save(text)
                self._log.has_unfinished_save = False
            case ["kept", str(saver), list(steps)]:
                self._log.note_kept(saver, steps)
            case ["claim", str(prefix), str(owner), int(rank)] if prefix not in self._claims:
                self._claims[prefix] = Claim(prefix, owner, f"agent{rank}")
                self._claims[prefix].hold()
            case _:
                round_.note(message)
        self._changed.notify()
