"""`elastic_agent.SnapshotStorage`."""

import copy
import io
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex

import torch
from torch.distributed.checkpoint import FileSystemReader, StorageReader, StorageWriter
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, SavePlan
from torch.futures import Future

from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.checkpoints.structure import (
    STRUCTURE,
    Reference,
    read_structure,
    saved_hyperparameters,
)
from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.frameworks.dcp_checkpoints import DistributedCheckpoints
from elastic_agent.runtime.frameworks.framework_checkpoints import Listing, agree_on_newest
from elastic_agent.runtime.frameworks.resized_reader import ResizedReader
from elastic_agent.runtime.snapshots.buffer import Entry
from elastic_agent.runtime.state import generators, sharding
from elastic_agent.runtime.state.deferred import DeferredState, Value
from elastic_agent.runtime.state.hyperparameters import Choice, Hyperparameters, base_values
from elastic_agent.runtime.state.loading import unpickle
from elastic_agent.runtime.state.settings import CheckpointDir, Settings, as_step
from elastic_agent.runtime.state.state import require_group
from elastic_agent.runtime.state.tensor_builder import TensorBuilder

_STEP = re.compile(r"([0-9]+)/*$")
_SETTING = re.compile(r"(?P<group>(.*\.)?param_groups\..+)\.(?P<key>[^.]+)")


class SnapshotStorage(StorageWriter, StorageReader):
    """A storage writer and reader for `torch.distributed.checkpoint` that saves to memory.

    Pass it as the `storage_writer` of `dcp.save` and the `storage_reader` of `dcp.load`. Each save
    takes a snapshot, as `State` does, and checkpoints are written to disk in the background.
    `dcp.async_save` is not supported, and not needed: `dcp.save` does not wait for the disk.

    Create the storage on every rank, after `init_process_group`, and use it from one thread. The
    constructor waits for the other ranks, and finds the newest saved state. Load that state before
    the first call of `is_due` or `dcp.save`. Used as a context manager, the storage calls `close`
    at the end of the block.

    Args:
        checkpoint_dir: The folder for checkpoints, as for `State`.
        save_every: The number of steps between checkpoints, as for `State`.
        keep: The number of checkpoints to keep, as for `State`.
        overhead: The largest fraction of training time that snapshots may take, as for `State`.
        hyperparameters: `"new"` or `"saved"`, to choose between optimizer settings, as for `State`.
        reset: The keys of the state dict that may start afresh on a different number of ranks.
        keep_every: The number of steps between checkpoints that are never deleted, as for `State`.

    Attributes:
        step: The number of steps already completed in the state that `dcp.load` will load, or 0 if
            there is nothing to load. It is the same number that `State.restore` returns, and does
            not change during training. A loop that counts from 1 continues with
            `range(storage.step + 1, steps + 1)`.

    Raises:
        StateLostError: The job had made progress, but none of it can be restored.
        MismatchError: The saved state does not fit this job, or another job uses the folder.
        DiskError: `checkpoint_dir` cannot be read, and there is no snapshot in memory.
        RuntimeError: The job has several ranks and no process group.
    """

    def __init__(
        self,
        checkpoint_dir: CheckpointDir = None,
        save_every: int = 100,
        keep: int = 3,
        overhead: float | None = 0.02,
        *,
        hyperparameters: Choice = None,
        reset: Collection[str] = (),
        keep_every: int | None = None,
    ) -> None:
        settings = Settings(
            checkpoint_dir, save_every, keep, overhead, hyperparameters, reset, keep_every
        )
        require_group("SnapshotStorage()")
        self._state = state = DeferredState(settings)
        self._thread = threading.get_ident()
        best, error = None, None
        if settings.folder:  # Earlier launches may have saved there with torch's own storage.
            own = DistributedCheckpoints(str(settings.folder.path))
            state.roll_back(Listing(own))
            best, error = agree_on_newest(
                own, None, state.collectives, state.ownership, state.disk, state.latest_step
            )
        rank, size = state.collectives.rank, state.collectives.size
        found = state.find(lambda saved, _: ResizedReader(saved, reset, rank, size), best, error)
        state.watch({})
        self._not_loaded: Collection[str] = found.resized.reset if found.resized else ()
        structure = found.resized.structure if found.resized else found.tensors.get(STRUCTURE)
        self._saved_hyperparameters = (
            None if structure is None else saved_hyperparameters(bytes_of(structure))
        )
        self.step = found.restored.step
        self._reader: _SnapshotReader | ResizedReader | FileSystemReader | None = None
        if found.resized:
            self._reader = found.resized
        elif found.framework_checkpoint:
            self._reader = FileSystemReader(found.framework_checkpoint.path)
        elif found.origin:
            self._reader = _SnapshotReader(self.step, found.tensors, found.origin.entries)
        self._named: int | None = None  # the step in this call's `checkpoint_id`
        self._asked: int | None = None  # the last step that `is_due` or a save was given

    def __enter__(self) -> "SnapshotStorage":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_due(self, step: SupportsIndex) -> bool:
        """Say whether the script should call `dcp.save` now.

        Call this after `optimizer.step()`, at every step, on every rank, with the same value. It
        keeps the saves within `overhead`, and lets a planned stop save the current step. The next
        `dcp.save` is recorded under this step.

        A loop with its own save interval can skip `is_due`, and instead give `dcp.save` a
        `checkpoint_id` that ends in the step, such as `"step-100"`.

        Args:
            step: The number of steps completed so far. In a loop that counts from 1, this is the
                step that has just run.

        Returns:
            The same answer on all ranks. If it is `True`, every rank must call `dcp.save`.

        Raises:
            ValueError: `step` has not increased, or the ranks have passed different steps.
            RuntimeError: The storage is closed.
            SnapshotsStopped: No further snapshot can be taken.
        """
        self._reader = None  # The next snapshot reuses the reader's memory.
        self._asked = as_step(step)
        return self._state.is_due(self._asked)

    def close(self) -> None:
        """Write the last `dcp.save` to `checkpoint_dir`, and wait until it is on disk.

        Call this on every rank, after the loop. It waits for the other ranks as `State.close` does.

        Raises:
            SaveError: The last checkpoint could not be saved.
        """
        self._reader = None
        self._state.close()

    # The interface that torch calls.

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        number = _STEP.search(os.fspath(checkpoint_id)) if checkpoint_id else None
        self._named = int(number[1]) if number else None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def prepare_local_plan(self, plan: Any) -> Any:
        if isinstance(plan, SavePlan):
            # torch would have only one rank save a replicated tensor. With an empty plan each rank
            # keeps all its tensors, so it can restore alone and sends rank 0 no plan.
            return SavePlan([], planner_data={})
        items = [item for item in plan.items if item.dest_index.fqn not in self._not_loaded]
        return replace(plan, items=items)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != self._thread:
            raise RuntimeError(
                "SnapshotStorage is for save(), not async_save(). It does not wait for a disk."
            )
        if self._named is None and self._asked is None:
            raise RuntimeError(
                "this save has no step. Call storage.is_due(step) before it, or give it a "
                "checkpoint_id that ends in the step, such as 'step-100'."
            )

    def write_data(self, plan: SavePlan, planner: Any) -> Future[Any]:
        step = self._asked if self._named is None else self._named
        assert step is not None
        self._reader, self._named, self._asked = None, None, step
        _refuse_other_kinds_of_shards(planner.state_dict)
        _note_hyperparameters(self._state.hyperparameters, planner.state_dict)
        # Save each entry of the flat dict as an object, so that its key on disk is torch's.
        self._state.take(step, {key: Value(value) for key, value in planner.state_dict.items()})
        return _done([])

    def finish(self, metadata: Metadata, results: Any) -> None:
        """The snapshot completes in the background, during the next steps."""

    def read_metadata(self) -> Metadata:
        return self._source.read_metadata()

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *_: Any) -> None:
        if isinstance(self._reader, FileSystemReader):
            self._reader.set_up_storage_reader(metadata, is_coordinator)

    def read_data(self, plan: LoadPlan, planner: Any) -> Future[None]:
        self._named = None
        launched = _hyperparameters_among(planner.state_dict)
        loaded = self._source.read_data(plan, planner)
        if launched:
            self._settle_hyperparameters(launched, planner.original_state_dict)
        self._state.note_loaded()
        return loaded

    def _settle_hyperparameters(self, launched: Mapping[str, Any], state: dict[str, Any]) -> None:
        """Reconcile the settings from before the load, `launched`, with the loaded `state`."""
        hyperparameters, (flat, paths) = self._state.hyperparameters, flatten_state_dict(state)
        hyperparameters.values = base_values(_groups_among(launched))
        groups = _groups_among(flat)
        if hyperparameters.settle_groups(self._saved_hyperparameters, groups):
            values = {f"{name}.{k}": v for name, group in groups.items() for k, v in group.items()}
            values |= {name: rates for name, rates in launched.items() if name.endswith("base_lrs")}
            for name in values.keys() & paths.keys():
                set_element(state, paths[name], values[name])

    @property
    def _source(self) -> "_SnapshotReader | ResizedReader | FileSystemReader":
        if self._reader is None:
            raise RuntimeError(
                "there is nothing to load. Load only if storage.step is not 0, and before the "
                "first is_due() or save."
            )
        return self._reader


class _SnapshotReader:
    """Reads a rank's own snapshot, as if it were a checkpoint with only this rank's shards."""

    def __init__(
        self, step: int, tensors: Mapping[str, torch.Tensor], entries: Mapping[str, Entry]
    ) -> None:
        self._step = step
        self._shards: dict[int, tuple[Any, Any]] = {}  # by id: global shape and shard offset
        builder = TensorBuilder({}, {}, may_keep_values=False)
        keys = read_structure(bytes_of(tensors[STRUCTURE])).values()
        copied_by_torch = {value.name for value in keys if isinstance(value, Reference)}

        def tensor_for(reference: Reference) -> Any:
            if reference.subclass is None and reference.name not in copied_by_torch:
                return builder.build(reference, tensors[reference.name])
            local = tensors[reference.name] if reference.subclass is None else reference.subclass
            if reference.sharding:
                start = reference.start or entries[reference.name].start
                self._shards[id(local)] = reference.sharding[2], start
            return local

        self._values, extras = unpickle(tensors[STRUCTURE], tensor_for, {}, step)
        self._generators = extras.generators

    def read_metadata(self) -> Metadata:
        return Metadata({key: self._describe(value) for key, value in self._values.items()})

    def read_data(self, plan: LoadPlan, planner: Any) -> Future[None]:
        self._refuse_other_shards(plan, planner.state_dict)
        for item in plan.items:
            value = self._values[item.storage_index.fqn]
            if item.type == LoadItemType.BYTE_IO:
                torch.save(value, pickled := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(pickled.getvalue()))
                continue
            for dim, extent in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                if extent != (0, value.shape[dim]):  # A tensor subclass may have no `narrow`.
                    value = value.narrow(dim, *extent)
            with torch.no_grad():
                planner.commit_tensor(item, planner.resolve_tensor(item).copy_(value))
        generators.set_states(self._generators)
        return _done(None)

    def _describe(self, value: Any) -> TensorStorageMetadata | BytesStorageMetadata:
        if not torch.is_tensor(value):
            return BytesStorageMetadata()
        whole, start = self._shards.get(id(value), (value.shape, [0] * value.dim()))
        chunk = ChunkStorageMetadata(torch.Size(start), value.shape)
        return TensorStorageMetadata(TensorProperties(value.dtype), torch.Size(whole), [chunk])

    def _refuse_other_shards(self, plan: LoadPlan, wanted: Mapping[str, Any]) -> None:
        """Raise if this rank's shard is not enough. torch would silently load only a part."""
        covered: Counter[str] = Counter()
        for item in plan.items:
            covered[item.dest_index.fqn] += math.prod(item.lengths)
        for key, tensor in wanted.items():
            local = sharding.local_of(tensor)
            if key in self._values and torch.is_tensor(local) and covered[key] < local.numel():
                raise MismatchError(
                    f"{key} was sharded in another way in step {self._step}. Load that step's "
                    "folder by its checkpoint_id alone, and continue in another checkpoint_dir."
                )


def _hyperparameters_among(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return copies of the optimizer and scheduler settings: a load fills tensors in place."""
    names = (name for name in flat if "param_groups." in name or name.endswith("base_lrs"))
    return {name: copy.deepcopy(flat[name]) for name in names}


def _groups_among(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        if "param_groups." in name and (match := _SETTING.fullmatch(name)):
            groups.setdefault(match["group"], {})[match["key"]] = value
    return groups


def _note_hyperparameters(hyperparameters: Hyperparameters, flat: Mapping[str, Any]) -> None:
    """Record the settings that stay constant. A new run shows its optimizer only in a save."""
    present = base_values(_groups_among(flat))
    hyperparameters.values = {
        name: {key: old for key, old in values.items() if present.get(name, {}).get(key) == old}
        for name, values in (hyperparameters.values or present).items()
    }


def _refuse_other_kinds_of_shards(state: Mapping[str, Any]) -> None:
    for key, value in state.items():
        if hasattr(local := sharding.local_of(value), "local_shards"):
            raise TypeError(
                f"{key} is a {type(local).__name__}, which SnapshotStorage could not load. Shard "
                "with DTensors, as FSDP2 does, or FSDP version 1 with a device_mesh."
            )


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
