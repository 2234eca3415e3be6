"""The shared memory that has a seat's snapshots, and the agent's child that serves it.

The memory is the agent's own, so it outlives the workers and that child too. Nothing is made until
a worker first calls, so a script without a `State` pays nothing. `runtime.holder.server` is the
other end.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from elastic_agent.process.kept_process import KeptProcess, Program, own_command
from elastic_agent.process.streams import Stream
from elastic_agent.process.threads import in_thread
from elastic_agent.runtime.checkpoints.claim import Claim
from elastic_agent.runtime.holder import messages
from elastic_agent.runtime.holder.client import STEP_BYTES
from elastic_agent.runtime.holder.server import Setup
from elastic_agent.runtime.snapshots.buffers import PER_RANK
from elastic_agent.runtime.snapshots.memory import amount
from elastic_agent.workers import Assignment, Ending
from rendezvous.member.member import Member
from rendezvous.records import Resume
from rendezvous.util.aio import Condition, within
from rendezvous.util.net import listen
from rendezvous.util.text import duration, printable, shortened

log = logging.getLogger(__name__)

# After a planned stop's signal, workers that handle it are let out of `commit` this much later.
# The others must have died of it by then, or they would begin a step that is lost.
RELEASE_AFTER = 0.5
_LONGEST_ERROR = 500
_LONGEST_DIFFERENCE = 1500


class _Memory:
    """What lasts from round to round."""

    def __init__(self, per_seat: int) -> None:
        self.for_peers = listen()
        self.steps = os.memfd_create("steps")
        self.fingerprints = os.memfd_create("fingerprints")
        self.buffers = [
            [os.memfd_create("snapshot") for _ in range(PER_RANK)] for _ in range(per_seat)
        ]
        self.files = [self.steps, self.fingerprints, *(fd for fds in self.buffers for fd in fds)]

    def last_step(self) -> int:
        data = os.pread(self.steps, STEP_BYTES * len(self.buffers), 0)
        steps = (data[at : at + STEP_BYTES] for at in range(0, len(data), STEP_BYTES))
        return max((int.from_bytes(step, "big") for step in steps), default=0)

    def close(self) -> None:
        self.for_peers.close()
        for fd in self.files:
            os.close(fd)


@dataclass
class _Round:
    assignment: Assignment
    channel: socket.socket | None = None  # to the child, while it runs
    saving: set[int] = field(default_factory=set)  # the ranks that have a checkpoint_dir
    # The workers that have exited 0 and whose last saves go on, with where to pass their endings.
    exited: dict[int, tuple[Ending, Callable[[Ending], None]]] = field(default_factory=dict)
    failed_saves: int = 0
    save_error: str = ""
    resume: Resume | None = None
    is_stopping: bool = False
    has_stopped: bool = False

    def note_resume(self, resume: Resume) -> None:
        """A script's second `State` must not hide that its first has resumed inexactly."""
        if resume.resumed == "inexact" or not (self.resume and self.resume.resumed == "inexact"):
            self.resume = resume.replace(
                source=shortened(printable(resume.source), _LONGEST_ERROR, " ... "),
                difference=shortened(printable(resume.difference), _LONGEST_DIFFERENCE, " ... "),
            )

    def order(self, *message: object) -> None:
        if self.channel:
            with contextlib.suppress(OSError):
                messages.send(self.channel, message)


class HolderProcess:
    def __init__(self, per_seat: int, last_save_patience: float | None = None) -> None:
        """A rank that has exited waits `last_save_patience` seconds for the others to do so."""
        self._per_seat, self._patience = per_seat, last_save_patience
        self._memory: _Memory | None = None
        self._round: _Round | None = None
        self._serving: asyncio.Task[None] | None = None
        self._claims: dict[str, Claim] = {}  # on the job's checkpoint folders
        self._logged_size = 0
        self._changed = Condition()

    @property
    def reached(self) -> int:
        """The last step that a worker has committed in this round."""
        return self._memory.last_step() if self._memory else 0

    def begin_round(self, assignment: Assignment) -> str:
        """Return the value that tells workers where their holder is."""
        last = self._round.assignment if self._round and self.reached else None
        if last and (last.seat, last.restarts + 1) == (assignment.seat, assignment.restarts):
            assignment = replace(assignment, predecessor=None)  # What is here is newer by now.
        if self._memory:
            os.ftruncate(self._memory.steps, 0)
        address, token = f"torchrun-resilient-{secrets.token_hex(8)}", secrets.token_hex(16)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(f"\0{address}")
        listener.listen()
        self._round = _Round(assignment)
        self._serving = asyncio.create_task(
            self._serve(self._round, listener, token, self._serving)
        )
        self._serving.add_done_callback(lambda _: listener.close())
        return f"{address}:{token}"

    def after_last_save(self, ending: Ending, pass_on: Callable[[Ending], None]) -> None:
        """Pass an ending on. A worker that has exited 0 has finished only once it is saved."""
        round_ = self._round
        if not (round_ and ending.finished and ending.rank in round_.saving):
            pass_on(ending)
        elif round_.is_stopping:
            pass_on(replace(ending, stopped=True))
        elif round_.channel is None:
            pass_on(_without_holder(ending))
        else:
            if ending.local_rank == 0:
                log.info("the last save follows, once all ranks have ended. It has no time limit.")
            round_.exited[ending.rank] = ending, pass_on
            round_.order("exited", ending.rank, self._patience)

    async def save_before_stop(self, seconds: float) -> None:
        """Have the workers take a last snapshot, and have that saved. This takes bounded time."""
        round_ = self._round
        if round_ and round_.channel:
            round_.is_stopping = True
            round_.order("stop", seconds)
            stopped = self._changed.until(lambda: round_.has_stopped or not round_.channel)
            if not await within(seconds, stopped):
                log.warning("the workers' state has not been saved in %s.", duration(seconds))

    def end_round(self) -> None:
        """Call this when the workers are signalled. No last save is waited for any longer."""
        if round_ := self._round:
            if round_.is_stopping:
                asyncio.get_running_loop().call_later(RELEASE_AFTER, round_.order, "release")
            round_.is_stopping = round_.has_stopped = True
            while round_.exited:
                ending, pass_on = round_.exited.popitem()[1]
                pass_on(replace(ending, stopped=True))
            self._changed.notify()

    async def report(self, member: Member) -> None:
        """Tell the gang where the snapshots are served, of the resume, and of failed saves."""
        while True:
            port = self._memory.for_peers.getsockname()[1] if self._memory else 0
            if port != member.presence.snapshot_port:
                member.update_presence(snapshot_port=port)
            round_, number = self._round, member.job.round
            has_news = round_ and (round_.failed_saves or round_.resume)
            if round_ and has_news and round_.assignment.restarts + 1 == number:
                member.update_report(
                    number,
                    failed_saves=round_.failed_saves,
                    save_error=round_.save_error,
                    resume=round_.resume,
                )
            await self._changed.next()

    async def save_when_held(self, member: Member) -> None:
        """Save the last snapshot whenever the job begins to wait for a file to be put back."""
        while True:
            await member.changed.until(lambda: member.job.code.changed)
            if (round_ := self._round) and round_.assignment.restarts + 2 == member.job.round:
                round_.order("stop", 0)
            await member.changed.until(lambda: not member.job.code.changed)

    async def close(self) -> None:
        """The snapshots are gone after this."""
        await _cancel(self._serving)
        while self._claims:
            await in_thread(self._claims.popitem()[1].release)
        if self._memory:
            self._memory.close()
        self._memory = self._round = self._serving = None

    async def _serve(
        self,
        round_: _Round,
        listener: socket.socket,
        token: str,
        earlier: asyncio.Task[None] | None,
    ) -> None:
        # Workers wait in the backlog meanwhile, so none uses a buffer that is still written to.
        await _cancel(earlier)
        if not (self._memory or round_.assignment.reached):
            await _readable(listener)
        try:
            why = await self._run_child(round_, listener, token)
        except OSError as error:
            why = str(error)
        log.warning("the snapshot holder has ended (%s). The snapshots are still there.", why)
        while round_.exited:
            ending, pass_on = round_.exited.popitem()[1]
            pass_on(_without_holder(ending))
        self._changed.notify()
        while True:  # A worker that is hung up on fails, and the next round has a new child.
            await _readable(listener)
            listener.accept()[0].close()

    async def _run_child(self, round_: _Round, listener: socket.socket, token: str) -> str:
        """Return only if it dies, with what is known of that."""
        self._memory = memory = self._memory or _Memory(self._per_seat)
        self._changed.notify()
        assignment, before = round_.assignment, round_.assignment.predecessor
        setup = Setup(
            run=assignment.run,
            secret=assignment.secret,
            token=token,
            address=assignment.address,
            predecessor=(before.address, before.port) if before else None,
            reached=assignment.reached,
            resume_rules=assignment.resume_rules.model_dump(),
            for_workers=listener.fileno(),
            for_peers=memory.for_peers.fileno(),
            steps=memory.steps,
            fingerprints=memory.fingerprints,
            buffers=memory.buffers,
        )
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, contextlib.closing(Stream()) as output:
            with theirs:
                fds = [theirs.fileno(), setup.for_workers, setup.for_peers, *memory.files]
                program = Program(
                    own_command("elastic_agent.runtime.holder.server", theirs.fileno()),
                    {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                    {1: output.inlet, 2: output.inlet, **{fd: fd for fd in fds}},
                )
                child = KeptProcess(program, assignment.silence_limit)
            try:
                ours.setblocking(False)
                round_.channel = ours
                round_.order(*setup)
                with contextlib.suppress(ConnectionError):
                    while data := await asyncio.get_running_loop().sock_recv(
                        ours, messages.LONGEST
                    ):
                        self._update(round_, json.loads(data))
                return output.last_line() or "it was killed"
            finally:
                round_.channel = None
                await child.stop(signal.SIGKILL, 0)

    def _update(self, round_: _Round, message: list[object]) -> None:
        match message:
            case ["saves", int(rank)]:
                round_.saving.add(rank)
            case ["grown", int(size)] if size > 1.1 * self._logged_size + (64 << 20):
                self._logged_size = size
                log.info("snapshots now take %s of this node's memory.", amount(size))
            case ["failed save", str(text)]:
                round_.failed_saves += 1
                round_.save_error = shortened(printable(text), _LONGEST_ERROR, " ... ")
                log.warning("%s.", round_.save_error)
            case ["last save", int(rank), problem] if rank in round_.exited:
                ending, pass_on = round_.exited.pop(rank)
                pass_on(replace(ending, unsaved=str(problem or "")))
            case ["resume", fields]:
                round_.note_resume(Resume.model_validate(fields))
            case ["claim", str(prefix), str(owner), int(rank)] if prefix not in self._claims:
                self._claims[prefix] = Claim(prefix, owner, f"agent{rank}")
                self._claims[prefix].hold()
            case ["stopped"]:
                round_.has_stopped = True
        self._changed.notify()


def _without_holder(ending: Ending) -> Ending:
    """A restart brings a new holder, which makes the last save."""
    error = "HolderLostError: the agent's snapshot holder has died before the last save"
    return replace(ending, exit_code=None, recorded=error)


async def _readable(connection: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)


async def _cancel(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
