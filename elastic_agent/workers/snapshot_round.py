"""The agent's record of one round: what its snapshot server reports, and the exits that wait."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from elastic_agent.workers import Assignment, WorkerExit
from elastic_agent.workers.snapshot_child import SnapshotChild
from rendezvous.core import sightings
from rendezvous.records.bad_steps import BadStep, RollbackResult, TrialPassed
from rendezvous.records.state import Resume
from rendezvous.util.aio import now
from rendezvous.util.text import printable, shortened

log = logging.getLogger(__name__)

_LONGEST_ERROR = 500
_LONGEST_DIFFERENCE = 1500


@dataclass
class SnapshotRound:
    assignment: Assignment
    child: SnapshotChild | None = None  # while it serves the workers
    saving: set[int] = field(default_factory=set)  # the ranks that have a checkpoint_dir
    # By rank, the workers that have exited 0 and whose last save is running, and whom to tell.
    exited: dict[int, tuple[WorkerExit, Callable[[WorkerExit], None]]] = field(default_factory=dict)
    news: dict[str, Any] = field(default_factory=dict)  # fields of the agent's `Report`
    bad_steps: dict[int, BadStep] = field(default_factory=dict)  # by rank
    is_stopping: bool = False
    has_stopped: bool = False
    progressed_at: float = 0.0  # when a planned stop's save last made progress

    def note(self, message: list[object]) -> None:
        """Take in a message of the server's that concerns only this round. Ignore any other."""
        match message:
            case ["progress"]:
                self.progressed_at = now()
            case ["warning", str(text)]:
                log.warning("%s.", one_line(text))
            case ["stopped"]:
                self.has_stopped = True
            case ["last save", int(rank), problem] if rank in self.exited:
                worker_exit, pass_on = self.exited.pop(rank)
                pass_on(replace(worker_exit, unsaved=str(problem or "")))
            case ["resume", fields]:
                self._note_resume(Resume.model_validate(fields))
            case ["bad step", fields]:
                self._note_bad_step(BadStep.model_validate(fields))
            case ["trial passed", fields]:
                self.news["trial_passed"] = TrialPassed.model_validate(fields)
            case ["rollback", int(step), str(problem)]:
                self.news["rollback"] = RollbackResult(restored=step, problem=one_line(problem))

    def note_failed_save(self, text: str) -> None:
        self.news["failed_saves"] = self.news.get("failed_saves", 0) + 1
        self.news["save_error"] = one_line(text)
        log.warning("%s.", self.news["save_error"])

    def _note_resume(self, resume: Resume) -> None:
        """A script's second `State` must not hide that its first has resumed inexactly."""
        earlier = self.news.get("resume")
        if resume.resumed == "inexact" or not (earlier and earlier.resumed == "inexact"):
            self.news["resume"] = resume.replace(
                source=one_line(resume.source),
                difference=shortened(printable(resume.difference), _LONGEST_DIFFERENCE, " ... "),
            )

    def _note_bad_step(self, found: BadStep) -> None:
        self.bad_steps[found.rank] = found.replace(what=one_line(found.what))
        self.news["bad_step"] = sightings.combined(self.bad_steps.values())

    def after_last_save(
        self, worker_exit: WorkerExit, pass_on: Callable[[WorkerExit], None], wait: float | None
    ) -> None:
        """Report an exit, after any last save. That save waits `wait` seconds for other ranks."""
        if not (worker_exit.finished and worker_exit.rank in self.saving):
            pass_on(worker_exit)
        elif self.is_stopping:
            pass_on(replace(worker_exit, stopped=True))
        elif self.child is None:
            pass_on(without_server(worker_exit))
        else:
            if worker_exit.local_rank == 0:
                log.info(
                    "the last checkpoint will be saved once all ranks have exited, with no time "
                    "limit."
                )
            self.exited[worker_exit.rank] = worker_exit, pass_on
            self.order("exited", worker_exit.rank, wait)

    def pass_on_exits(self, amend: Callable[[WorkerExit], WorkerExit]) -> None:
        """Stop waiting for the last saves, and report the workers that have exited."""
        while self.exited:
            worker_exit, pass_on = self.exited.popitem()[1]
            pass_on(amend(worker_exit))

    def order(self, *message: object) -> None:
        if self.child:
            self.child.send(*message)


def without_server(worker_exit: WorkerExit) -> WorkerExit:
    """Report a failure, so that the restart's new snapshot server makes the last save."""
    error = "HolderLostError: the agent's snapshot server has died before the last save"
    return replace(worker_exit, exit_code=None, recorded=error)


def one_line(error: str) -> str:
    return shortened(printable(error), _LONGEST_ERROR, " ... ")
