"""A make-believe script with a `State`: its steps, the agents' snapshots, and the checkpoints."""

import asyncio
from collections import defaultdict

from elastic_agent.runtime.state.in_memory import seats_for_copies
from elastic_agent.workers.state_log import StateLog
from rendezvous.records.state import HeldSnapshot, HeldState
from rendezvous.util.aio import Condition, forever, now, within
from tests.support import outputs

STEP_SECONDS = 0.1
SNAPSHOT_EVERY = 4
LOST = "elastic_agent.StateLostError: a rank's state was lost with its copy"


class Memory:
    """One agent's `Snapshots`. It has two of its own and two copies, as `(seat, step, round)`."""

    def __init__(self, training, process):
        self._training, self.process = training, process
        training.memories.append(self)
        self.port = len(training.memories)
        self.own, self.copies, self.log = [], [], StateLog()
        self.is_in_use = False

    @property
    def parts(self):
        return {*self.own, *self.copies} if self.process.is_alive else set()

    def keep(self, pair, part):
        pair[:] = [*[other for other in pair if other != part][-1:], part]

    def held(self):
        snapshots = tuple(
            HeldSnapshot(seat=seat, step=step, version=f"{step}-{round_}")
            for seat, step, round_ in sorted(self.parts)
        )
        state = HeldState(
            snapshots=snapshots,
            progress=self.log.progress,
            has_unfinished_save=self.log.has_unfinished_save,
        )
        return state if self.is_in_use else None

    def progress(self, collectives):
        return self.log.progress if self.is_in_use else None

    async def save_before_stop(self, timeout, *, is_unordered):
        if round_ := self._training.rounds.get(self.process.worker.round):
            await round_.stop(self.process.worker, timeout, is_unordered)

    async def save(self, request, timeout, *, is_host, on_done):
        training = self._training
        version = tuple(map(int, request.version.split("-")))
        joined = training.savers[request.number]
        joined.append(self)
        training.changed.notify()

        def has_all_parts():
            return training.is_whole(version, joined)

        try:
            error = "the save has made no progress"
            if await within(timeout, training.changed.until(has_all_parts)):
                error = await training.write(version[0], timeout, has_all_parts)
            if not error and (0, *version) in self.parts:
                self.log.note_checkpoint(version[0], training.save_seconds, request.round - 1)
            on_done(error)
            await forever()
        finally:
            joined.remove(self)


class Round:
    """It begins once every seat's worker has started, and trains while all of them live."""

    def __init__(self, training, workers):
        self._training, self._workers = training, sorted(workers, key=lambda worker: worker.rank)
        self._memories = [worker.process.memory for worker in self._workers]
        nodes = [worker.process.node for worker in self._workers]
        self._neighbours = [self._memories[seat] for seat in seats_for_copies(nodes)]
        self.number = workers[0].round
        self.step = self._latest = self._saving = self._last_save = None
        self._stopping = set()
        self._task = asyncio.create_task(self._run())

    @property
    def _is_whole(self):
        return all(worker.is_alive and not worker.is_stuck for worker in self._workers)

    async def stop(self, worker, timeout, is_unordered):
        training = self._training
        if self._latest is None:
            return
        self._stopping |= set(self._workers) if is_unordered else {worker}
        training.changed.notify()
        if await within(timeout, training.changed.until(self._are_all_stopping)):
            self._last_save = self._last_save or asyncio.create_task(self._save_last(timeout))
            await asyncio.shield(self._last_save)

    def _are_all_stopping(self):
        return len(self._stopping) == len(self._workers)

    async def _save_last(self, timeout):
        if self._is_whole:
            self._snapshot((self.step, self.number))
        if self._training.has_folder and self._latest[0] > self._training.saved:
            await self._save(self._latest[0], timeout)

    async def _run(self):
        training = self._training
        await asyncio.sleep(training.startup_seconds)
        if not (self._is_whole and self._restore()):
            return
        while self._is_whole and not self._stopping:
            self.step += 1
            for worker in self._workers:
                worker.reached = self.step
            if self.step % SNAPSHOT_EVERY == 0:
                self._snapshot((self.step, self.number))
            await asyncio.sleep(STEP_SECONDS)

    def _restore(self):
        training, world = self._training, self._training.world
        found = []
        for worker, own, neighbour in zip(
            self._workers, self._memories, self._neighbours, strict=True
        ):
            former = [training.memories[source.port - 1] for source in worker.assignment.sources]
            parts = {*own.own}.union(*(other.parts for other in (neighbour, *former)))
            found.append({part[1:] for part in parts if part[0] == worker.rank})
        version = max(set.intersection(*found), default=(0, self.number))
        version = max(version, (training.saved, self.number), key=lambda one: one[0])
        world.require(version[0] >= training.newest_surviving(), "a restore missed a snapshot")
        if not version[0] and self._workers[0].assignment.reached:
            training.was_lost = True
            self._workers[0].end(exit_code=1, stderr=outputs.traceback(LOST))
            return False
        self.step = version[0]
        training.restores.append(self.step)
        for worker, memory in zip(self._workers, self._memories, strict=True):
            worker.reached, memory.is_in_use = self.step, True
            memory.process.member.update_record(snapshots={"snapshot_port": memory.port})
            if training.has_folder:
                memory.log.note_folder(training.saved)
        self._snapshot(version)
        return True

    def _snapshot(self, version):
        training, self._latest = self._training, version
        for seat, memory in enumerate(self._memories):
            memory.keep(memory.own, (seat, *version))
            if (neighbour := self._neighbours[seat]) is not memory:
                neighbour.keep(neighbour.copies, (seat, *version))
            memory.log.note_snapshot(version[0], now())
        is_due = version[0] // training.save_every > training.saved // training.save_every
        is_busy = self._stopping or (self._saving and not self._saving.done())
        if training.has_folder and is_due and not is_busy:
            self._memories[0].log.has_unfinished_save = True
            self._saving = asyncio.create_task(self._save(version[0], 600))

    async def _save(self, step, timeout):
        def goes_on():
            agents = (worker.process for worker in self._workers)
            return all(agent.is_alive and agent.worker.round == self.number for agent in agents)

        if not await self._training.write(step, timeout, goes_on):
            self._memories[0].log.note_checkpoint(step, self._training.save_seconds)


class Training:
    """Give one to a `World` before its first agent starts."""

    startup_seconds = 0.3
    save_seconds = 0.5
    was_lost = False  # A restore has found nothing, although the job had trained.
    disk = "sound"  # or "fails", or "stalls"

    def __init__(self, world, *, has_folder=True, save_every=10**6):
        self.world, self.has_folder, self.save_every = world, has_folder, save_every
        world.training = self
        self.memories, self.rounds, self.savers = [], {}, defaultdict(list)
        self.saved = 0
        self.restores = []  # the step of each
        self.changed = Condition()

    @property
    def step(self):
        return max(worker.reached for worker in self.world.peers_of(self.world.workers[-1]))

    def memory_for(self, process):
        return Memory(self, process)

    def on_start(self, worker):
        worker.process.memory.log.begin_round(worker.round)
        if len(peers := self.world.peers_of(worker)) == self.world.size:
            self.rounds[worker.round] = Round(self, peers)

    def is_whole(self, version, memories):
        parts = set().union(*(memory.parts for memory in memories))
        return all((seat, *version) in parts for seat in range(self.world.size))

    def newest_surviving(self):
        """The newest step of which every part is with an agent that the job can count on."""
        memories = [memory for memory in self.memories if not memory.process.is_out_of_touch]
        versions = {part[1:] for memory in memories for part in memory.parts}
        return max((one[0] for one in versions if self.is_whole(one, memories)), default=0)

    async def write(self, step, timeout, goes_on):
        """Return an error, or "" once the step is saved."""
        if self.disk == "stalls":
            await asyncio.sleep(timeout)
            return "the save has made no progress"
        await asyncio.sleep(self.save_seconds)
        if self.disk == "fails" or not goes_on():
            return "Input/output error" if goes_on() else "the save was cut short"
        self.saved = max(self.saved, step)
        return ""

    def check_end(self, job):
        """The newest snapshot that still exists is saved, or the job says that it is not."""
        if job.phase == "succeeded" or not self.has_folder:
            return
        is_saved = self.saved >= self.newest_surviving()
        self.world.require(is_saved or job.state.missed_save, "a snapshot was dropped in silence")
        claimed = job.state.checkpoint.step if job.state.checkpoint else 0
        self.world.require(claimed <= self.saved, "a step was said to be saved, and is not")
