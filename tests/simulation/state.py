"""A make-believe script with a `State`: its steps, the agents' snapshots, and the checkpoints."""

import asyncio
import math
from collections import defaultdict
from functools import partial

from elastic_agent.runtime.state.pairing import Site, seats_for_copies
from elastic_agent.workers.state_log import StateLog
from rendezvous.records.bad_steps import RollbackResult, TrialPassed
from rendezvous.records.state import HeldSnapshot, HeldState, Resume
from rendezvous.util.aio import Condition, forever, now, within
from tests.simulation import steps
from tests.support import outputs

STEP_SECONDS = 0.1
SNAPSHOT_EVERY = 4
LOST = "elastic_agent.runtime.state.StateLostError: a rank's state was lost with its copy"


class Memory:
    """One agent's `Snapshots`. It has two of its own and two copies, as `(seat, step, round)`."""

    keeper = None

    def __init__(self, training, process):
        self._training, self.process = training, process
        training.memories.append(self)
        self.port = len(training.memories)
        self.own, self.copies, self.log = [], [], StateLog()
        self.is_in_use = False

    @property
    def parts(self):
        return {*self.own, *self.copies} if self.process.is_alive else set()

    def keep(self, pair, part, keeping):
        """Overwrite the older of the two, unless that is of the version `keeping`."""
        others = sorted((one for one in pair if one != part), key=lambda one: one[1:] == keeping)
        pair[:] = [*others[-1:], part]

    def held(self):
        snapshots = tuple(
            HeldSnapshot(seat=seat, step=step, version=f"{step}-{round_}", round=round_)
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
                error = await training.write(version, timeout, has_all_parts)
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
        sites = [Site(worker.process.node) for worker in self._workers]
        self._neighbours = [self._memories[seat] for seat in seats_for_copies(sites)]
        self.number = workers[0].round
        self.step = self._latest = self._saving = self._last_save = None
        self._stopping = set()
        self._rules = rules = self._workers[0].assignment.step_rules
        self._trial, self._skipped = rules.trial, list(rules.skipped)
        self._marks, self._odd = frozenset(), set()
        self._restored, self._has_halted = None, False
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
        if self._is_whole and not self._has_halted:
            self._take_snapshot()
        if self._training.has_folder and self._latest[0] > self._training.saved:
            await self._save(self._latest, timeout)

    async def _run(self):
        training = self._training
        await asyncio.sleep(training.startup_seconds)
        if not (self._is_whole and self._restore()):
            return
        while self._is_whole and not (self._stopping or self._has_halted):
            if self.step >= training.last_step:
                self._finish()
                return
            self._train(self.step + 1)
            await asyncio.sleep(STEP_SECONDS)

    def _finish(self):
        self._take_snapshot()
        if not self._has_halted:
            self._training.result = self._marks
            for worker in self._workers:
                worker.end(exit_code=0)

    def _train(self, step):
        training, trial = self._training, self._trial
        if any(first <= step <= last for first, last in self._skipped):
            self._marks |= {step}
        if step not in training.steps_run and any(s.planted_at == step for s in training.spoilers):
            self._marks |= {"planted"}
        training.steps_run.add(step)
        self._spoil(step)
        if self._has_halted:
            return
        self.step = step
        for worker in self._workers:
            worker.reached = step
        has_passed = trial and step >= trial.bad_step.seen_at
        if has_passed:
            same = all(one.has_same_inputs for one in training.spoilers)
            self._report(self._workers[0], trial_passed=TrialPassed(has_same_inputs=same))
            self._trial = None
        if step % SNAPSHOT_EVERY == 0 or has_passed or (trial and step == trial.bad_step.after):
            self._take_snapshot()

    def _spoil(self, step):
        training, errors, is_seen = self._training, {}, {}
        for spoiler in training.spoilers:
            for worker in spoiler.strike(step, self._workers, self._marks):
                if spoiler.kind == "raise":
                    errors[worker] = spoiler.error
                elif spoiler.kind == "nan":
                    is_seen[worker] = spoiler.is_seen
                else:
                    self._odd.add(worker.rank)
                    self._marks |= {"drift"}
        if errors:
            self._has_halted = True
            for worker in self._workers:
                stderr = outputs.traceback(errors.get(worker, outputs.PEER_GONE))
                end = partial(worker.end, exit_code=1, stderr=stderr, committed=self.step)
                self._when_noticed(worker, end)
        elif is_seen and self._rules.is_checked:
            self._halt(lambda w: steps.non_finite(w.rank, step, is_origin=is_seen.get(w, False)))
        elif is_seen:
            self._marks |= {"nan"}

    def _halt(self, finding_of):
        self._has_halted = True
        for worker in self._workers:
            self._when_noticed(worker, partial(self._report, worker, bad_step=finding_of(worker)))

    def _when_noticed(self, worker, action):
        delay = self._training.notices_after(worker)
        asyncio.get_running_loop().call_later(delay, lambda: worker.is_alive and action())

    def _report(self, worker, **news):
        if (member := worker.process.member).job.round == self.number:
            member.update_report(self.number, **news)

    def _take_snapshot(self):
        if self._odd and self._rules.is_checked and self._rules.compares_replicas:
            found = {"after": self._latest[0], "step": self.step, "odd": self._odd}
            self._halt(lambda w: steps.drift(w.rank, **found, size=len(self._workers)))
        else:
            self._snapshot((self.step, self.number))

    def _in_memory(self):
        found = []
        for worker, own in zip(self._workers, self._memories, strict=True):
            seated = [other for other in self._memories if other is not own]
            former = [self._training.memories[s.port - 1] for s in worker.assignment.sources]
            parts = {*own.own}.union(*(other.parts for other in (*seated, *former)))
            found.append({part[1:] for part in parts if part[0] == worker.rank})
        return [one for one in set.intersection(*found) if one[1] >= self._rules.rolled_back_in]

    def _restore(self):
        training, world, order = self._training, self._training.world, self._rules.rollback
        in_memory, limit = self._in_memory(), self._trial and self._trial.restores
        problem = order and training.roll_back(order.step, self.number)
        if order and not problem:
            in_memory, limit = [], None
            self._skipped += [order.skip] if order.skip else []
        # At equal steps, memory comes first.
        known = [*sorted(in_memory, reverse=True), *((s, self.number) for s in training.on_disk)]
        if older := [one for one in known if limit is not None and one[0] <= limit]:
            known = older
            training.passed_over |= {one for one in training.marks if one[0] > limit}
        version = max(known, key=lambda one: one[0], default=(0, self.number))
        world.require(version[0] >= training.newest_surviving(), "a restore missed a snapshot")
        if not version[0] and self._workers[0].assignment.reached and not known:
            training.was_lost = True
            self._workers[0].end(exit_code=1, stderr=outputs.traceback(LOST))
            return False
        self.step, self._restored = version[0], version
        if version in in_memory:
            self._marks = training.marks[version]
            world.require(version[1] >= training.rolled_back_in, "a rollback was undone")
        else:
            self._marks = training.on_disk.get(self.step, frozenset())
        training.restores.append(self.step)
        for worker, memory in zip(self._workers, self._memories, strict=True):
            worker.reached, memory.is_in_use = self.step, True
            memory.process.member.update_record(snapshots={"snapshot_port": memory.port})
            if training.has_folder:
                memory.log.note_folder(
                    max((s for s in training.on_disk if s <= self.step), default=0)
                )
                memory.log.note_kept("State", list(training.on_disk))
        self._report(
            self._workers[0], resume=Resume(step=self.step, source="", resumed="unchecked")
        )
        if order:
            result = RollbackResult(restored=self.step, problem=problem)
            self._report(self._workers[0], rollback=result)
        self._snapshot(version)
        return True

    def _snapshot(self, version):
        training, self._latest = self._training, version
        training.marks[version] = self._marks
        keeping = self._trial and self._restored
        for seat, memory in enumerate(self._memories):
            memory.keep(memory.own, (seat, *version), keeping)
            if (neighbour := self._neighbours[seat]) is not memory:
                neighbour.keep(neighbour.copies, (seat, *version), keeping)
            memory.log.note_snapshot(version[0], now())
        is_due = version[0] // training.save_every > training.saved // training.save_every
        is_busy = self._stopping or (self._saving and not self._saving.done())
        if training.has_folder and is_due and not (is_busy or self._trial):
            self._memories[0].log.has_unfinished_save = True
            self._saving = asyncio.create_task(self._save(version, 600))

    async def _save(self, version, timeout):
        def goes_on():
            agents = (worker.process for worker in self._workers)
            return all(agent.is_alive and agent.worker.round == self.number for agent in agents)

        if not await self._training.write(version, timeout, goes_on):
            self._memories[0].log.note_checkpoint(version[0], self._training.save_seconds)
            self._memories[0].log.note_kept("State", list(self._training.on_disk))


class Training:
    """Give one to a `World` before its first agent starts.

    A state's "marks" stand for its weights: the numbers of the steps that were skipped, and "nan",
    "drift" or "planted" for a fault that has got in. A clean run has none.
    """

    last_step = math.inf
    keep = 3
    result = None  # the marks of the last step
    rolled_back_in = 0
    startup_seconds = 0.3
    save_seconds = 0.5
    was_lost = False  # A restore has found nothing, although the job had trained.
    disk = "sound"  # or "fails", or "stalls"

    def __init__(self, world, *, has_folder=True, save_every=10**6):
        self.world, self.has_folder, self.save_every = world, has_folder, save_every
        world.training = self
        self.memories, self.rounds, self.savers = [], {}, defaultdict(list)
        self.spoilers, self.steps_run = [], set()
        self.marks = {}  # by version
        self.on_disk, self.set_aside = {}, []  # the checkpoints' steps; `on_disk` has their marks
        self.passed_over = set()  # the versions that a trial has left for an older state
        self.restores = []  # the step of each
        self.changed = Condition()

    @property
    def step(self):
        return max(worker.reached for worker in self.world.peers_of(self.world.workers[-1]))

    @property
    def saved(self):
        return max(self.on_disk, default=0)

    def notices_after(self, worker):
        """The seconds after which a worker reports a bad step, or dies of an exception."""
        return 0.01 * worker.rank

    def roll_back(self, step, round_):
        """Return why that is not possible, or ""."""
        if step not in self.on_disk:
            return "the checkpoint has been deleted"
        self.set_aside += [one for one in self.on_disk if one > step]
        self.on_disk = {one: marks for one, marks in self.on_disk.items() if one <= step}
        self.rolled_back_in = round_
        return ""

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
        versions = {part[1:] for memory in memories for part in memory.parts} - self.passed_over
        versions = {one for one in versions if one[1] >= self.rolled_back_in}
        return max((one[0] for one in versions if self.is_whole(one, memories)), default=0)

    async def write(self, version, timeout, goes_on):
        """Return an error, or "" once the step is saved."""
        if self.disk == "stalls":
            await asyncio.sleep(timeout)
            return "the save has made no progress"
        await asyncio.sleep(self.save_seconds)
        if self.disk == "fails" or not goes_on():
            return "Input/output error" if goes_on() else "the save was cut short"
        self.world.require(version[1] >= self.rolled_back_in, "a rolled back step was saved")
        self.on_disk[version[0]] = self.marks[version]
        self.on_disk = dict(sorted(self.on_disk.items())[-self.keep :])
        return ""

    def check_end(self, job):
        """The newest snapshot that still exists is saved, or the job says that it is not."""
        if job.phase == "succeeded" or not self.has_folder:
            return
        is_saved = self.saved >= self.newest_surviving() or job.bad_steps.rollback
        self.world.require(is_saved or job.state.missed_save, "a snapshot was dropped in silence")
        claimed = job.state.checkpoint.step if job.state.checkpoint else 0
        is_true = claimed <= self.saved or (job.bad_steps.rollback and claimed in self.set_aside)
        self.world.require(is_true, "a step was said to be saved, and is not")
