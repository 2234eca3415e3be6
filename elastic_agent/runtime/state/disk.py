"""Checkpoints, in a folder that every rank can reach.

    step-000000100/rank-0/    a `torch.distributed.checkpoint`, and index.json with its digests
    step-000000100/rank-1/    the same, without the tensors that are the same as rank 0's

A step's folder gets its name, by one rename, when every rank's part is whole.
"""

import contextlib
import inspect
import json
import os
import re
import shutil
import threading
import warnings
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from elastic_agent.runtime.notice import notice
from elastic_agent.runtime.state.agreement import Agreement
from elastic_agent.runtime.state.snapshot import Snapshot, digest_of

FORMAT = 1
KEPT = 3

_STEP = re.compile(r"step-([0-9]+)")


class MismatchError(ValueError):
    """The checkpoint is whole, and is not for this job or this version."""


class Disk:
    def __init__(self, folder: str | os.PathLike[str], save_every: int) -> None:
        # Import it here, so that the first save does not import it from a side thread.
        import torch.distributed.checkpoint

        self.folder, self.save_every = Path(folder).absolute(), save_every
        self._dcp: Any = torch.distributed.checkpoint
        self._writer = self.folder / ".writer"  # names the only round that may publish
        self._publishing = threading.Lock()  # The save before a stop may overtake a periodic one.
        self._published = 0  # the latest step, in this round
        warnings.filterwarnings(
            "ignore", ".*assuming the intent is to (save|load) in a single process"
        )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"checkpoint_dir {self.folder} cannot be made: {error.strerror}. "
                "Give a folder that every rank can write to."
            ) from None

    def steps(self) -> list[int]:
        """The latest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted((int(m[1]) for name in names if (m := _STEP.fullmatch(name))), reverse=True)

    def take_over(self, agreement: Agreement) -> None:
        """Keep earlier rounds from publishing. Call this on rank 0, before it lists the steps."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f".writer-{agreement.name}"
        draft.write_text(agreement.name)
        draft.replace(self._writer)
        self._published = 0
        for stale in self.folder.glob(".partial-*"):
            self._remove(stale)

    def save(self, snapshot: Snapshot, agreement: Agreement, topic: str) -> None:
        """Call this on every rank. Rank 0 publishes the checkpoint once all parts are written.

        It is rank 0 because its node hosts the store, which the others may find gone.
        """
        partial = self.folder / f".partial-{agreement.name}-{topic}"
        if snapshot.rank == 0:
            agreement.put(f"{topic}/digests", snapshot.digests)
        try:
            borrowable = agreement.get(f"{topic}/digests") if snapshot.rank else {}
            self._write(partial / f"rank-{snapshot.rank}", snapshot, borrowable, agreement.size)
        except (OSError, self._dcp.CheckpointException) as error:
            notice(f"rank {snapshot.rank} cannot save step {snapshot.step}: {_last_line(error)}")
        agreement.arrive(topic)
        if snapshot.rank == 0:
            agreement.timeout = timedelta(days=1)
            agreement.wait_for_all(topic)
            agreement.delete(f"{topic}/digests")
            try:
                with self._publishing:
                    self._publish(partial, snapshot.step, agreement)
            except OSError as error:
                notice(f"step {snapshot.step} is not saved: {error}.")
            self._remove(partial)

    def load(self, step: int, rank: int, size: int) -> Snapshot | None:
        """Return None, after a warning, if this rank's part is damaged or incomplete."""
        folder = self._folder_of(step)
        try:
            index = json.loads((folder / "rank-0" / "index.json").read_text())
            if index["format"] != FORMAT:
                raise MismatchError(f"{folder} is from a later torchrun-resilient. Upgrade it.")
            if index["size"] != size:
                raise MismatchError(
                    f"{folder} was saved by {index['size']} ranks, and this job has {size}. "
                    "Run as many as then, or use another checkpoint_dir."
                )
            index = json.loads((folder / f"rank-{rank}" / "index.json").read_text())
            borrowed = set(index["borrowed"])
            tensors = self._read(folder / f"rank-{rank}", index["digests"].keys() - borrowed)
            tensors |= self._read(folder / "rank-0", borrowed)
            if wrong := [
                name for name, t in tensors.items() if digest_of(t) != index["digests"][name]
            ]:
                raise ValueError(f"{wrong[0]} is not as it was saved")
        except MismatchError:
            raise
        except (Exception, self._dcp.CheckpointException) as error:
            notice(
                f"warning: {folder} is torn on rank {rank}, and is passed over: {_last_line(error)}"
            )
            return None
        return Snapshot(rank, step, tensors, index["digests"])

    def _folder_of(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}"

    def _write(
        self, folder: Path, snapshot: Snapshot, borrowable: Mapping[str, str], size: int
    ) -> None:
        borrowed = {
            name for name, digest in snapshot.digests.items() if borrowable.get(name) == digest
        }
        tensors = {name: t for name, t in snapshot.tensors.items() if name not in borrowed}
        folder.mkdir(parents=True, exist_ok=True)
        if tensors:
            # Without copying ahead, which would make a CUDA context from this thread.
            writer = self._dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
            self._alone("save")(tensors, storage_writer=writer, no_dist=True)
        index = {
            "format": FORMAT,
            "size": size,
            "digests": snapshot.digests,
            "borrowed": sorted(borrowed),
        }
        with open(folder / "index.partial", "w") as file:
            json.dump(index, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, folder / "index.json")

    def _read(self, folder: Path, names: set[str]) -> dict[str, torch.Tensor]:
        if not names:
            return {}
        reader = self._dcp.FileSystemReader(folder)
        layouts = reader.read_metadata().state_dict_metadata
        tensors = {
            name: torch.empty(
                layouts[name].size, dtype=layouts[name].properties.dtype, device="cpu"
            )
            for name in names
        }
        self._alone("load")(tensors, storage_reader=reader, no_dist=True)
        return tensors

    def _alone(self, verb: str) -> Any:
        """The function that takes `no_dist`. In older torch, only the deprecated one does."""
        function = getattr(self._dcp, verb)
        is_new = "no_dist" in inspect.signature(function).parameters
        return function if is_new else getattr(self._dcp, f"{verb}_state_dict")

    def _publish(self, partial: Path, step: int, agreement: Agreement) -> None:
        if self._writer.exists() and self._writer.read_text() != agreement.name:
            raise OSError(f"another round or job has taken over {self.folder}")
        if step <= self._published and self._folder_of(self._published).exists():
            return
        for rank in range(agreement.size):
            if not (partial / f"rank-{rank}" / "index.json").exists():
                raise OSError(
                    f"rank {rank}'s part is missing. Can every node write to {self.folder}?"
                )
        final = self._folder_of(step)
        # An older folder for this step must be damaged, or it would have been restored.
        self._remove(final)
        partial.rename(final)
        self._published = step
        descriptor = os.open(self.folder, os.O_RDONLY)
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
        os.close(descriptor)
        for old in [other for other in self.steps() if other <= step][KEPT:]:
            self._remove(self._folder_of(old))

    def _remove(self, folder: Path) -> None:
        """Rename before deleting, so that a half-deleted folder is never taken for a checkpoint."""
        renamed = self.folder / f".partial-{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            folder.rename(renamed)
        shutil.rmtree(renamed, ignore_errors=True)


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1]
