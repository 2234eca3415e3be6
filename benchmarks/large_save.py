"""A checkpoint of Llama-70B's 2,894 tensors on 512 simulated ranks, and a load of it on 256.

Every rank runs the real saver, through a `TCPStore`. Rank 0 has a process of its own, which also
serves the store, and the others are threads of a second process. The tensors are tiny, and a rank's
shards of one shape have equal values, so that only the cost of their number is measured.
"""

import gc
import multiprocessing
import re
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.checkpoints.parts import Checkpoint
from elastic_agent.runtime.checkpoints.resized import Resized
from elastic_agent.runtime.snapshot_server import GC_THRESHOLD
from elastic_agent.runtime.threads import in_thread
from rendezvous.util.net import listen
from tests.support.simulated_ranks import Piece, Split, saver_for, snapshot_of

RANKS, NEW_RANKS, LAYERS = 512, 256, 80
# Rows for each rank, and columns. As in the real model, the matrices have five shapes.
LAYER = {
    "attention.wq": (2, 2),
    "attention.wk": (1, 2),
    "attention.wv": (1, 2),
    "attention.wo": (2, 2),
    "feed_forward.w1": (7, 2),
    "feed_forward.w2": (2, 7),
    "feed_forward.w3": (7, 2),
    "attention_norm": (2,),
    "ffn_norm": (2,),
}
SHAPES = {f"layers.{n}.{name}.weight": s for n in range(LAYERS) for name, s in LAYER.items()}
SHAPES |= {"tok_embeddings.weight": (31, 2), "norm.weight": (2,), "output.weight": (31, 2)}


def state_of(rank):
    """723 parameters, Adam's three tensors for each, a generator's state, and the structure."""
    values = {shape: torch.full(shape, float(rank)) for shape in set(SHAPES.values())}

    def shard(name, shape):
        start = [rank * shape[0]] + [0] * len(shape[1:])
        return Piece(name, values[shape], [RANKS * shape[0], *shape[1:]], start, "Shard(0)")

    step = torch.ones(())
    adam = {
        n: {key: shard(f"optimizer.state.{n}.{key}", shape) for key in ("exp_avg", "exp_avg_sq")}
        | {"step": Piece(f"optimizer.state.{n}.step", step)}
        for n, shape in enumerate(SHAPES.values())
    }
    return {
        "model": {name: shard(f"model.{name}", shape) for name, shape in SHAPES.items()},
        "optimizer": {"state": adam, "param_groups": [{"lr": 0.1, "params": list(adam)}]},
        "data": Piece("data", torch.tensor([rank])),
    }


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def first_rank(folder, listener):
    gc.set_threshold(GC_THRESHOLD)  # as in the snapshot server
    where = "127.0.0.1", listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    first_rank.store = dist.TCPStore(*where, **options)  # It must outlast the other ranks' saves.
    saver = saver_for(folder, where, 0, RANKS)
    saving = in_thread(lambda: saver.save("save", 1, snapshot_of(state_of(0))))
    while not (folder / "step-000000001").exists() and not saving.done():
        time.sleep(0.01)
    named_at, memory_until_named = time.time(), peak_memory()
    saving.result()
    began = time.process_time()
    saver.add_metadata()
    return named_at, memory_until_named, time.process_time() - began, peak_memory()


def other_ranks(folder, port):
    """Return when the last write ended. One rank computes at a time, as they share the GIL."""
    gc.disable()  # Each collection would go through the objects of all these ranks.
    threads = []
    for rank in range(1, RANKS):
        saver = saver_for(folder, ("127.0.0.1", port), rank, RANKS)
        snapshot, writing = snapshot_of(state_of(rank)), threading.Event()
        saver.on_write = writing.set
        threads.append(in_thread(lambda s=saver, snapshot=snapshot: s.save("save", 1, snapshot)))
        assert writing.wait(60), f"rank {rank} has not begun to write"
    for thread in threads:
        thread.result()
    step = folder / "step-000000001"
    return max(files.index_file(step, rank).stat().st_mtime for rank in range(1, RANKS))


def time_to_plan(step, rank):
    """Everything that a new rank reads from the checkpoint before its first tensor."""
    began = time.process_time()
    saved = Resized(Checkpoint(step))
    assert [name for name in saved.first.structure if saved.differing_keys(name)] == ["data"]
    for tensor in saved.tensors.values():
        if whole := tensor.first.entry.whole:
            chunks = tensor.chunks_in(*Split(0, rank, NEW_RANKS).region(whole))
            assert len(chunks) == RANKS // NEW_RANKS
    return time.process_time() - began


def measure(folder, etcd, runs):
    """The save runs once, as one machine takes a minute to do the work of all its ranks."""
    spawn, folder = multiprocessing.get_context("spawn"), folder / "ckpt"
    with (
        listen() as listener,
        ProcessPoolExecutor(1, spawn) as alone,
        ProcessPoolExecutor(1, spawn) as together,
    ):
        first = alone.submit(first_rank, folder, listener)
        written_at = together.submit(other_ranks, folder, listener.getsockname()[1]).result()
        named_at, memory_until_named, for_metadata, memory = first.result()
    step = folder / "step-000000001"
    plan = median(time_to_plan(step, NEW_RANKS - 1 - run) for run in range(runs))
    tensors = len(Checkpoint(step).part(0).entries)
    size = (step / files.METADATA).stat().st_size
    yield f"{tensors:,} tensors on {RANKS} ranks", "Time", "Rank 0's peak memory"
    yield (
        "From the last rank's write to the checkpoint's name",
        f"{named_at - written_at:.2f} s",
        f"{memory_until_named / 2**20:.0f} MiB",
    )
    yield (
        f"torch's `.metadata` ({size / 2**20:.0f} MiB), afterwards",
        f"{for_metadata:.1f} s",
        f"{memory / 2**20:.0f} MiB",
    )
    yield f"One of {NEW_RANKS} new ranks plans its load", f"{plan:.2f} s", ""
