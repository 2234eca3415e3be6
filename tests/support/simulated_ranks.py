"""Many ranks of one save, as threads that run the real saver on snapshots made without a mesh."""

import io
import math
import pickle
from typing import NamedTuple

import torch.distributed as dist

from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.checkpoints.saver import Saver
from elastic_agent.runtime.checkpoints.structure import STRUCTURE
from elastic_agent.runtime.snapshots.buffer import Entry
from elastic_agent.runtime.snapshots.buffers import Snapshot
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import in_thread


class Piece:
    """A rank's tensor. With `whole`, `start` and `placement`, it stands for a DTensor's shard."""

    def __init__(self, name, values, whole=None, start=None, placement=None):
        self.name, self.data = name, memoryview(values.numpy().tobytes())
        self.entry = Entry(str(values.dtype), list(values.shape), len(self.data), whole, start)
        self.sharding = whole and (("cpu", None, ()), (placement,), tuple(whole), ())


class Split(NamedTuple):
    dim: int
    index: int
    count: int

    def region(self, whole):
        """Return the start and the shape of the shard, as `torch.chunk` would cut it."""
        each = math.ceil(whole[self.dim] / self.count)
        start, shape = [0] * len(whole), list(whole)
        start[self.dim] = min(whole[self.dim], self.index * each)
        shape[self.dim] = min(each, whole[self.dim] - start[self.dim])
        return start, shape

    def of(self, name, tensor):
        start, shape = self.region(tensor.shape)
        values = tensor.narrow(self.dim, start[self.dim], shape[self.dim])
        return Piece(name, values, list(tensor.shape), start, f"Shard({self.dim})")


def snapshot_of(states):
    pieces = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if type(value) is not Piece:
                return None
            pieces[value.name] = value
            return value.name, "cpu", value.sharding, {"requires_grad": False}

    pickler = Pickler(file := io.BytesIO())
    pickler.dump((states,))
    pickler.dump(({}, {}, {}, None))  # the `Extras`
    structure = file.getbuffer()
    entries = {name: piece.entry for name, piece in pieces.items()}
    entries[STRUCTURE] = Entry("torch.uint8", [len(structure)], len(structure))
    data = {name: memoryview(bytearray(piece.data)) for name, piece in pieces.items()}
    return Snapshot(entries, data | {STRUCTURE: structure}, sources={})


def saver_for(folder, store, rank, size, keep=3):
    collectives = StoreCollectives(store, "session", rank, size)
    writers = [Folder(folder).writer()]
    return Saver(Folder(folder), keep, None, writers, "", collectives, lambda: None, print)


def save(folder, states_by_rank, step=1, keep=3):
    """Save a step, but no metadata. Return rank 0's saver."""
    store, size = dist.HashStore(), len(states_by_rank)
    savers = [saver_for(folder, store, rank, size, keep) for rank in range(size)]
    threads = [
        in_thread(lambda saver=saver, states=states: saver.save("save", step, snapshot_of(states)))
        for saver, states in zip(savers, states_by_rank, strict=True)
    ]
    for thread in threads:
        thread.result(60)
    return savers[0]
