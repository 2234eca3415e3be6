"""Carries objects over a restart within one process: through a snapshot or through a checkpoint."""

import contextlib
import os
import tempfile
import weakref

import torch

from elastic_agent import State
from elastic_agent.runtime.snapshots.buffer import Buffer
from elastic_agent.runtime.state.copying.copier import Copier
from elastic_agent.runtime.state.loading import load
from elastic_agent.runtime.state.packing import Packer


def buffer_for(plan):
    buffer = Buffer(os.memfd_create("test"))
    weakref.finalize(buffer, os.close, buffer.fd)
    os.ftruncate(buffer.fd, plan.layout.size)
    return buffer


def copied(packer, objects):
    """Return the tensors of a snapshot, and the memory that they are in."""
    copier = Copier(may_overlap=False)
    buffer = buffer_for(plan := copier.plan(packed := packer.pack(objects), objects))
    copier.begin(packed, buffer, may_be_lost=False).finish()
    return plan.places_in(buffer), buffer.mapped()


def through_memory(build, change):
    """Return objects from `build` that `change` has been given, and new ones that are restored."""
    old = build()
    packer = Packer(old)
    change(**old)
    tensors, memory = copied(packer, old)
    new = build()
    load(new, Packer(new).originals, 1, tensors, is_shared=True)
    torch.frombuffer(memory, dtype=torch.uint8).fill_(0xA5)  # as the next snapshot would
    return old, new


def through_disk(build, change):
    with tempfile.TemporaryDirectory() as folder:
        with State(folder) as state:
            state.restore(**(old := build()))
            change(**old)
            state.commit(1)
        with State(folder) as state:
            new = build()
            assert state.restore(**new) == 1
    return old, new


@contextlib.contextmanager
def mesh_of_one(device="cpu"):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield torch.distributed.device_mesh.init_device_mesh(device, (1,))
    finally:
        torch.distributed.destroy_process_group()
