"""Finds the latest step that every rank can have, in memory or on disk, and restores it."""

import math
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints.access import is_lasting, system_failure
from elastic_agent.runtime.checkpoints.files import check_metadata, mark_as_damaged
from elastic_agent.runtime.checkpoints.folder import Folder, Saved, writer_name
from elastic_agent.runtime.checkpoints.parts import Checkpoint, Part
from elastic_agent.runtime.checkpoints.tensors import as_tensor
from elastic_agent.runtime.errors import DamageError, DiskError, UnfitNodeError
from elastic_agent.runtime.run import round_number, run_id
from elastic_agent.runtime.snapshot_server.client import Attachment, latest_step_for
from elastic_agent.runtime.snapshots.buffer import step_of
from elastic_agent.runtime.snapshots.buffers import Snapshot
from elastic_agent.runtime.state import StateLostError
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.state.hyperparameters import Hyperparameters
from elastic_agent.runtime.state.loading import load
from elastic_agent.runtime.state.originals import Originals
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.resharding import Resharded
from elastic_agent.runtime.state.rollback import TrainersCheckpoints, set_newer_aside
from elastic_agent.runtime.state.skipping import Ranges, recorded_in
from elastic_agent.runtime.state.transfers import wait_for_transfers
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import in_thread

_LONGEST_LIST = 500  # characters

# A function that reads what this rank needs of a step that another number of ranks has saved.
ReadResized = Callable[[Checkpoint, int], Any]


class FrameworkCheckpoint(NamedTuple):
    """A checkpoint that a framework has saved in its own format, and loads by itself."""

    step: int
    path: str
    lacks: str = ""  # missing state, without which the framework resumes inexactly
    run: str = ""  # the run that saved it, if known


@dataclass
class Restored:
    step: int = 0
    version: str | None = None  # the snapshot's version, if the step is from memory
    saved: int = 0  # the latest step on disk that is not past `step`
    writers: list[str] = field(default_factory=list)  # the writers that this round may replace
    source: str = ""  # "memory" or a checkpoint's path, unless nothing is restored
    # The snapshot to keep until `version` is complete: the newest complete one that is no later,
    # or `version` itself if there is none.
    kept: str | None = None


@dataclass
class Found:
    """A step that is read but not loaded. It has `tensors`, `resized`, a checkpoint, or nothing.

    Tensors from memory are views of the snapshot's buffer, so drop them before the next snapshot.
    """

    restored: Restored
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # The source of `tensors`. Ask for its `entries` only if they are needed: format 1 has to
    # compute them, and cannot for every mesh.
    origin: Snapshot | Part | None = None
    resized: Any = None  # what `ReadResized` has returned
    framework_checkpoint: FrameworkCheckpoint | None = None
    saved_by: str | None = None  # the run that saved the step, if it is from the disk


class _Survey(NamedTuple):
    """What rank 0 has found in the folder."""

    is_listed: bool = False
    writer: str = ""  # the folder's writer before this round
    checkpoints: Sequence[tuple[int, str, str]] = ()  # the usable ones: step, name and run
    unmade: str = ""  # why the folder cannot be made


def read_own(attachment: Attachment, version: str) -> Snapshot:
    return attachment.buffers.read(attachment.series, attachment.rank, version)


class Sources:
    """Searches memory and the disk. All ranks must call the same methods at the same time."""

    def __init__(
        self,
        attachment: Attachment,
        folder: Folder | None,
        collectives: StoreCollectives,
        ownership: Ownership | None,
        disk: DiskAccess,
        in_memory: Mapping[str, bool],
    ) -> None:
        """`in_memory` is the result of `versions_in_memory`."""
        self.attachment, self._folder, self.collectives = attachment, folder, collectives
        self._ownership, self._disk, self._in_memory = ownership, disk, in_memory
        self._on_disk: list[Saved] = []
        self._writer = writer_name(collectives.name, run_id(), round_number() - 1)
        self._writers = [self._writer]
        self._unreadable: Exception | None = None
        self._rollback_problem: str | None = None  # "" once a rollback has succeeded
        # The limit holds only if there is a state that old.
        self.latest_step = latest_step_for(attachment.step_rules)

    def roll_back(self, trainers: TrainersCheckpoints | None) -> None:
        """If an operator has ordered a rollback, leave only the wanted step and older ones."""
        if not (order := self.attachment.step_rules["rollback"]):
            return
        self._disk.is_optional = False
        if self.collectives.rank == 0:
            work = partial(set_newer_aside, order["step"], self._folder, trainers, self._ownership)
            self.collectives.put("rollback", self._disk.attempt(work, "the checkpoints"))
        self._rollback_problem = self.collectives.get("rollback")
        if not self._rollback_problem:
            self._in_memory, self.latest_step = {}, math.inf

    def skipped_steps(self, restored: Restored) -> Ranges:
        """Return the steps whose updates are left out, by this job or an earlier launch."""
        rules, ownership = self.attachment.step_rules, self._ownership
        skipped = list(rules["skipped"])
        if self._rollback_problem == "" and rules["rollback"]["skip"]:
            skipped.append(rules["rollback"]["skip"])
        if ownership is None:
            return skipped
        if self.collectives.rank == 0:
            is_new = not restored.source
            record = partial(recorded_in, ownership.skip_log, skipped, is_a_new_training=is_new)
            self.collectives.put("skipped", self._disk.attempt(record, ownership.folder) or skipped)
        return list(self.collectives.get("skipped"))

    def restore(
        self,
        objects: Mapping[str, Any],
        originals: Originals,
        hyperparameters: Hyperparameters,
        may_be_reset: Collection[str],
    ) -> Restored:
        found = self.find(partial(Resharded, objects=objects, reset=may_be_reset))
        restored = found.restored
        if found.resized:
            reset = textwrap.shorten(", ".join(found.resized.load(originals)), _LONGEST_LIST)
            hyperparameters.settle(found.resized.extras.hyperparameters, objects)
            ranks = "1 rank" if found.resized.size == 1 else f"{found.resized.size} ranks"
            self._say(
                f"step {restored.step} was saved by {ranks}, and this job has "
                f"{self.collectives.size}. This per-rank state is reset: {reset}."
            )
        elif found.tensors:
            is_shared = restored.version is not None
            extras = load(objects, originals, restored.step, found.tensors, is_shared=is_shared)
            hyperparameters.settle(extras.hyperparameters, objects)
        self.report(found)
        return restored

    def find(
        self,
        read_resized: ReadResized,
        framework: FrameworkCheckpoint | None = None,
        unreadable: Exception | None = None,
    ) -> Found:
        """`unreadable` is raised if nothing is found. It says why the disk may hold more."""
        self._unreadable = unreadable
        if self._folder:
            self._survey(self._folder)
        known = [*map(step_of, self._in_memory), *(one.step for one in self._on_disk)]
        known += [framework.step] if framework else []
        limit = self.latest_step if min(known, default=0) <= self.latest_step else math.inf
        version = next((one for one in self._in_memory if step_of(one) <= limit), None)
        framework = framework if framework and framework.step <= limit else None
        newest = step_of(version) if version else -1
        # At equal steps our state wins, as it has every rank's random generators.
        if framework and version and (framework.lacks or framework.step <= newest):
            framework = None
        newest = framework.step - 1 if framework else newest
        for one in (one for one in self._on_disk if newest < one.step <= limit):
            if found := self._read_from_disk(one, read_resized):
                return found
        saved = max((one.step for one in self._on_disk if one.step <= newest), default=0)
        if framework:
            restored = Restored(framework.step, None, saved, self._writers, source=framework.path)
            return Found(restored, framework_checkpoint=framework, saved_by=framework.run)
        if not version:
            self._refuse_to_start_afresh()
            return Found(Restored(writers=self._writers))

        complete = (one for one, is_complete in self._in_memory.items() if is_complete)
        kept = next((one for one in complete if one <= version), version)
        self._fetch(version, kept)
        snapshot = read_own(self.attachment, version)
        tensors = {name: as_tensor(e, snapshot.data[name]) for name, e in snapshot.entries.items()}
        restored = Restored(newest, version, saved, self._writers, "memory", kept)
        return Found(restored, tensors, snapshot)

    def report(self, found: Found, asked: str | bool | None = None) -> None:
        """Report where the run resumes, to the user and in the folder's log of runs."""
        if self._ownership and self.collectives.rank == 0:
            began_from = found.saved_by
            if found.restored.version:  # An earlier round began the run, but could not log it.
                began_from = next((one.run for one in self._on_disk if one.run != run_id()), None)
            note = partial(self._ownership.note_launch, began_from=began_from, asked=asked)
            self._disk.attempt(note, self._ownership.folder)
        step, source = found.restored.step, found.restored.source
        if self.collectives.rank == 0 and self._rollback_problem is not None:
            self.attachment.snapshot_server.report("rollback", step, self._rollback_problem)
        if not source:
            self._say("there is nothing to restore: starting at step 0.")
            return
        text = f"restored step {step} from {source}."
        if (lost := self._reached - step) > 0:
            steps = "1 step is" if lost == 1 else f"{lost} steps are"
            text += f" {steps} lost: the job had reached step {self._reached}."
        self._say(text)

    @property
    def _reached(self) -> int:
        """The furthest step that the job is known to have reached. Damaged checkpoints count."""
        return max([self.attachment.reached, *(one.step for one in self._on_disk)])

    def _fetch(self, version: str, keeping: str) -> None:
        """Wait until every rank has the snapshot. In a collective, that wait could time out."""
        server = self.attachment.snapshot_server
        fetching = in_thread(partial(server.fetch, version, keeping))
        doing = f"fetching step {step_of(version)} from another node"
        wait_for_transfers(self.collectives, "fetch", fetching, server.transferred, doing=doing)

    def _survey(self, folder: Folder) -> None:
        """List the checkpoints, and raise on a node that cannot see what the others do."""
        collectives = self.collectives
        if collectives.rank == 0:
            collectives.put("on disk", self._take_over(folder))
        survey = _Survey(*collectives.get("on disk"))
        self._on_disk = [Saved(step, folder.path / n, run) for step, n, run in survey.checkpoints]
        self._writers.append(survey.writer)
        if survey.unmade:
            self._say(f"warning: cannot use checkpoint_dir {folder.path}: {survey.unmade}.")
            self._unreadable = DiskError(
                f"checkpoint_dir {folder.path} cannot be made: {survey.unmade}. "
                "Give a folder that every rank can write to."
            )
        if collectives.size > 1 and survey.is_listed:
            self._compare_views(folder)

    def _take_over(self, folder: Folder) -> _Survey:
        """Become the folder's writer, now or in the background, and list this run's checkpoints."""
        attempt, ownership = partial(self._disk.attempt, where=folder.path), self._ownership
        writer = attempt(folder.writer)
        refusal = attempt(partial(self._become_writer, folder))
        if ownership and refusal != "":
            ownership.catch_up(folder, self._writer)
        listed = attempt(folder.checkpoints)
        if listed is None:
            return _Survey(writer=writer or "")
        if refusal and not attempt(folder.path.is_dir):
            return _Survey(True, unmade=refusal)
        if refusal:
            notice(f"warning: cannot write to checkpoint_dir {folder.path}: {refusal}.")
        self.attachment.snapshot_server.report("kept", "State", [one.step for one in listed])
        usable = []
        for step, path, run in listed:
            if ownership and ownership.is_undone(step, run):
                attempt(partial(folder.discard, path))
            elif ownership and not ownership.accepts(run):
                notice(f"warning: {path} is from another run, and is skipped.")
            else:
                usable.append((step, path.name, run))
        return _Survey(True, writer or "", usable)

    def _become_writer(self, folder: Folder) -> str:
        """Take the folder over. Return the reason if the file system refuses."""
        try:
            folder.take_over(self._writer)
        except OSError as error:
            if not is_lasting(error) and not isinstance(error, FileNotFoundError):
                raise
            return str(error)
        return ""

    def _compare_views(self, folder: Folder) -> None:
        """Check that all nodes see the same folder. A rank whose disk access fails abstains."""
        collectives, size = self.collectives, self.collectives.size

        def look() -> dict[str, bool]:
            # A mark or a checkpoint proves that all nodes of some round shared this very folder.
            is_known = folder.is_shared() or folder.has_checkpoints()
            is_current = folder.writer() == self._writer
            return {"known": is_known, "unknown": not is_known, "current": is_current}

        blind = {"known": False, "unknown": False, "current": False}
        view = self._disk.attempt(look, folder.path) or blind
        counts = collectives.counts("folder", view)
        if counts["unknown"] and counts["known"] >= size / 2:
            if view["unknown"]:
                raise UnfitNodeError(
                    f"this node cannot see checkpoint_dir {folder.path}, which the job's other "
                    "nodes share. Mount it here."
                )
            collectives.barrier("never met")  # The other node's error ends the round.
        elif counts["unknown"] and counts["known"]:
            text = f"only {counts['known']} of {size} ranks can see what is in {folder.path}"
            self._say(f"warning: {text}.")
            self._on_disk = []
            self._unreadable = StateLostError(f"{text}. Mount it on every node.")
        elif counts["current"] == size and collectives.rank == 0:
            self._disk.attempt(folder.mark_as_shared, folder.path)

    def _read_from_disk(self, saved: Saved, read_resized: ReadResized) -> Found | None:
        """Return None if any rank's part is damaged, or is unreadable while memory has a step."""
        collectives, path, found = self.collectives, saved.path, None
        try:
            if not self._disk.has_failed:
                found = self._disk.retrying(partial(self._read, saved, read_resized))
        except DamageError as error:
            notice(
                f"warning: {path} is incomplete or damaged on rank {collectives.rank}, and is "
                f"skipped: {error}"
            )
            mark_as_damaged(path)
        except Exception as error:
            if not system_failure(error):
                raise
            self._disk.fail(f"{path} on rank {collectives.rank}", error)
        is_whole = collectives.intersection(f"load/{path.name}", ["whole"] if found else [])
        return found if is_whole else None

    def _read(self, saved: Saved, read_resized: ReadResized) -> Found:
        step, path, run = saved
        restored = Restored(step, None, step, self._writers, source=str(path.parent))
        checkpoint = Checkpoint(path)
        if self.collectives.rank == 0:
            check_metadata(path, checkpoint.part(0).index)
        if checkpoint.size != self.collectives.size:
            return Found(restored, resized=read_resized(checkpoint, step), saved_by=run)
        part = checkpoint.part(self.collectives.rank)
        return Found(restored, part.read_all(), part, saved_by=run)

    def _refuse_to_start_afresh(self) -> None:
        if self._unreadable:
            raise self._unreadable
        if (folder := self._folder) and self._on_disk:
            raise StateLostError(
                f"every checkpoint in {folder.path} is incomplete or damaged, as the warnings "
                "above say. To start from step 0, give another checkpoint_dir."
            )
        if folder and (others := self._disk.attempt(folder.others, folder.path)):
            raise StateLostError(
                f"{folder.path} has {others[-1]}, which another program has saved. "
                "SnapshotStorage can resume from such a checkpoint. With State, load it yourself "
                "before restore(), and give another checkpoint_dir."
            )
        if self._reached:
            where = f"{folder.path} has no checkpoint" if folder else "there is no checkpoint_dir"
            raise StateLostError(
                f"the job had reached step {self._reached}, but a rank's state was lost with its "
                f"copy, and {where}. To start from step 0, run the job again."
            )

    def _say(self, text: str) -> None:
        if self.collectives.rank == 0:
            notice(text)
