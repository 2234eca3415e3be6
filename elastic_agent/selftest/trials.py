"""Injects one fault after another into a training job, and compares it with an undisturbed run."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elastic_agent.selftest.local_job import JobError, LocalJob
from rendezvous.records.base import FrozenModel

log = logging.getLogger(__name__)

SCRIPTS = ("plain", "recoverable")
NODE_KILLED = "node killed"  # This fault comes last, because it uses up the spare.
_SIGNALS = {
    "worker killed": signal.SIGKILL,
    "worker frozen": signal.SIGSTOP,
    "worker hung": signal.SIGUSR1,  # The script then sleeps.
}
FAULTS = (*_SIGNALS, NODE_KILLED)

_TRAINING = Path(__file__).with_name("training.py")
_SNAPSHOT_COST = Path(__file__).with_name("snapshot_cost.py")
SNAPSHOT_MEGABYTES = 500
_SURVIVOR, _TARGET = _RANKS = (0, 1)
_PAUSE = 0.1  # after each step, to keep the steps few: the undisturbed run repeats them all
_STEPS_BETWEEN_FAULTS = 7


class Setup(FrozenModel):
    """The software and the backend, as the workers report them."""

    software: str
    backend: str


class StepReport(FrozenModel):
    number: int
    round: int
    rank: int
    pid: int
    weights: str  # a digest


@dataclass
class Trial:
    script: str
    fault: str
    restarts: int = 0  # exactly one, if the trial passes
    seconds_lost: float | None = None  # None if the job never got past its last step again
    kept_survivor: bool = False  # the other rank still has its process
    steps: list[StepReport] = field(default_factory=list)  # of the round that followed
    is_identical: bool = False  # the weights in `steps` match the undisturbed run's

    @property
    def has_recovered(self) -> bool:
        return self.seconds_lost is not None and self.restarts == 1

    @property
    def has_passed(self) -> bool:
        return self.has_recovered and self.is_identical


class Trials:
    def __init__(self, folder: Path, endpoint: str | None, hang_timeout: float) -> None:
        """With an etcd `endpoint` the job has two nodes and a spare. Without, it has one node."""
        self._folder, self._endpoint, self._hang_timeout = folder, endpoint, hang_timeout
        self._jobs = 0
        self._steps: list[StepReport] = []  # of the present job
        self._latest: dict[int, StepReport] = {}  # by rank
        self.setup: Setup | None = None

    def run(self, scripts: Sequence[str], faults: Sequence[str]) -> list[Trial]:
        """Try each fault on each script. Raise `JobError` if a job cannot train without faults."""
        trials = [Trial(script, fault) for script in scripts for fault in faults]
        for script in scripts:
            waiting = [trial for trial in trials if trial.script == script]
            while waiting:  # If a job does not recover, a new one takes the remaining trials.
                self._run_one_job(script, waiting)
        steps = [step for trial in trials for step in trial.steps]
        right = self._undisturbed_weights(max((step.number for step in steps), default=1))
        for trial in trials:
            trial.is_identical = all(step.weights == right[step.number] for step in trial.steps)
        return trials

    def snapshot_cost(self) -> str:
        """Return a sentence or two on what a snapshot costs on this machine."""
        log.info("timing snapshots.")
        folder, script = self._folder / "snapshot-cost", [_SNAPSHOT_COST, SNAPSHOT_MEGABYTES]
        policy = {"max_restarts": 0, "warm_start": False}
        job = LocalJob(folder, script, endpoint=None, seats=1, workers=1, policy=policy)
        with contextlib.closing(job):
            job.start("node-a")
            return job.expect(r"selftest cost (.*)")[1]

    def _run_one_job(self, script: str, waiting: list[Trial]) -> None:
        log.info("starting a %s script.", script)
        policy = {"timeouts": {"hang": self._hang_timeout}, "max_restarts": 2 * len(waiting)}
        policy["backoff"] = 0  # A job that cannot recover should fail at once.
        with self._job([script, "--pause", _PAUSE], self._endpoint, policy) as job:
            job.until_warm()
            self._train_further(job)
            try:
                while waiting:
                    self._try(job, trial := waiting.pop(0))
                (job.folder / "stop").touch()
                job.finish()
            except JobError as error:
                trial.seconds_lost = None
                log.error("%s.", error.summary)

    def _try(self, job: LocalJob, trial: Trial) -> None:
        log.info("%s script: %s.", trial.script, trial.fault)
        before, began = dict(self._latest), time.monotonic()
        round_ = before[_TARGET].round
        self._inject(job, trial.fault, before[_TARGET].pid)

        def is_past_its_last_step() -> bool:
            reached = max(step.number for step in self._steps if step.round == round_)
            return all(s.round > round_ and s.number > reached for s in self._latest.values())

        job.read_until(is_past_its_last_step, "a recovery")
        trial.seconds_lost = time.monotonic() - began
        self._train_further(job)
        survivor = self._latest[_SURVIVOR]
        trial.restarts = survivor.round - round_
        trial.kept_survivor = survivor.pid == before[_SURVIVOR].pid
        # An aborted rank may have reported garbage at the end of the old round, and then unwound.
        trial.steps = [step for step in self._steps if step.round == survivor.round]

    def _inject(self, job: LocalJob, fault: str, pid: int) -> None:
        for node in job.agents:
            for worker in job.workers_on(node):
                if worker.pid == pid and fault == NODE_KILLED:
                    return job.kill_node(node)
                if worker.pid == pid:
                    return worker.send_signal(_SIGNALS[fault])
        raise JobError(f"the job has lost rank {_TARGET} without a fault", job)

    def _train_further(self, job: LocalJob) -> None:
        goal = len(self._steps) + _STEPS_BETWEEN_FAULTS * len(_RANKS)
        job.read_until(lambda: len(self._steps) >= goal, "training")

    def _undisturbed_weights(self, steps: int) -> dict[int, str]:
        log.info("running the same %d steps without a fault.", steps)
        policy = {"max_restarts": 0, "warm_start": False}
        with self._job(["plain", "--steps", steps], None, policy) as job:
            job.finish()
        return {step.number: step.weights for step in self._steps}

    @contextlib.contextmanager
    def _job(
        self, arguments: Sequence[object], endpoint: str | None, policy: Mapping[str, object]
    ) -> Iterator[LocalJob]:
        self._jobs += 1
        self._steps, self._latest = [], {}
        seats, nodes = (2, ["node-a", "node-b", "node-c"]) if endpoint else (1, ["node-a"])
        job = LocalJob(
            self._folder / f"job-{self._jobs}",
            [_TRAINING, *arguments],
            endpoint=endpoint,
            seats=seats,
            workers=len(_RANKS) // seats,
            policy=policy,
            on_line=self._update,
        )
        with contextlib.closing(job):
            for node in nodes:
                job.start(node)
            yield job

    def _update(self, line: str) -> None:
        if facts := line.partition("selftest step ")[2]:
            self._steps.append(step := StepReport.model_validate_json(facts))
            self._latest[step.rank] = step
        elif facts := line.partition("selftest setup ")[2]:
            self.setup = Setup.model_validate_json(facts)
