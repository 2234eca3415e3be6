"""Lets `dcp.load` read one of our checkpoints that another number of ranks has saved."""

import io
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan
from torch.futures import Future

from elastic_agent.runtime.checkpoints import differences, files
from elastic_agent.runtime.checkpoints.access import exists, retrying
from elastic_agent.runtime.checkpoints.parts import Checkpoint
from elastic_agent.runtime.checkpoints.resized import Resized
from elastic_agent.runtime.checkpoints.structure import STRUCTURE, Reference, is_plain, leaves
from elastic_agent.runtime.checkpoints.tensors import dtype_of
from elastic_agent.runtime.errors import DamageError

_GENERATOR_WORDS = ("rng", "random", "generator")  # in a key


class ResizedReader:
    """Shows torch each tensor as one chunk. Where the ranks differed, all get rank 0's values.

    It does without torch's `.metadata`, which may still be missing, and which lists every shard.
    """

    def __init__(
        self, checkpoint: Checkpoint, may_be_reset: Collection[str], rank: int, size: int
    ) -> None:
        self._folder = checkpoint.folder
        if exists(mark := self._folder / files.DAMAGED):
            raise DamageError(f"an earlier load has found damage. After a repair, delete {mark}")
        # The new ranks share the check for damage, as `dcp.load` cannot go to an earlier step.
        for saved_by in range(rank, checkpoint.size, size):
            files.check_part(checkpoint.folder, saved_by)
        saved = Resized(checkpoint)
        state, self.structure = saved.first.structure, saved.first.read(STRUCTURE)

        def may_differ(name: str) -> bool:
            if isinstance(value := state[name], Reference):
                return differences.may_differ(value, saved.tensor(value.name))
            return any(word in name.lower() for word in _GENERATOR_WORDS)

        self.reset = [name for name in state if saved.differing_keys(name) and not may_differ(name)]
        differences.refuse_to_reset(checkpoint.size, self.reset, may_be_reset)
        tensors = {path: t for path, t in saved.tensors.items() if not isinstance(path, str)}
        values = {path: value for path, value in leaves(state) if is_plain(value)}
        self._paths = {".".join(map(str, path)): path for path in (*tensors, *values)}
        self._tensors, self._values = tensors, values

    def read_metadata(self) -> Metadata:
        return Metadata({key: self._describe(key) for key in self._paths}, self._paths)

    def read_data(self, plan: LoadPlan, planner: Any) -> Future[None]:
        for item in plan.items:
            path = self._paths[item.storage_index.fqn]
            if item.type == LoadItemType.BYTE_IO:
                torch.save(self._values[path], pickled := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(pickled.getvalue()))
                continue
            read = partial(self._tensors[path].read, item.storage_offsets, item.lengths)
            try:
                region = retrying(read)
            except DamageError:
                files.mark_as_damaged(self._folder)  # The restart then takes an earlier step.
                raise
            with torch.no_grad():
                planner.commit_tensor(item, planner.resolve_tensor(item).copy_(region))
        loaded: Future[None] = Future()
        loaded.set_result(None)
        return loaded

    def _describe(self, key: str) -> TensorStorageMetadata | BytesStorageMetadata:
        if (tensor := self._tensors.get(self._paths[key])) is None:
            return BytesStorageMetadata()
        whole = torch.Size(tensor.first.whole)
        chunk = ChunkStorageMetadata(torch.Size([0] * len(whole)), whole)
        return TensorStorageMetadata(TensorProperties(dtype_of(tensor.first.entry)), whole, [chunk])
