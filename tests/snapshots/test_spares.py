"""A spare's buffers, and its first restore."""

import contextlib
import os
from concurrent import futures
from pathlib import Path

import pytest

from elastic_agent.runtime.snapshot_server.spare_buffers import SpareBuffers
from elastic_agent.runtime.snapshots import memory
from elastic_agent.runtime.snapshots.buffer import Buffer
from tests.snapshots.test_peers import Node
from tests.support.cluster import until

MIB = 1 << 20

SCRIPT = """
import os, time
from datetime import timedelta
from pathlib import Path
import torch, torch.distributed as dist
import elastic_agent
from elastic_agent.runtime.snapshot_server.client import AgentAttachment

def over_a_slow_link(self, method, *arguments, call=AgentAttachment._call):
    if method == "fetch":
        time.sleep(7)
    return time.monotonic_ns() if method == "transferred" else call(self, method, *arguments)

if is_spare := os.environ["PET_NODE_NAME"] == "spare":
    AgentAttachment._call = over_a_slow_link
    while not Path("go").exists():
        time.sleep(0.02)
dist.init_process_group("gloo")
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
state = elastic_agent.State(overhead=1)
weights = torch.full((5 << 20,), float(dist.get_rank()))
step = state.restore(net={"weights": weights})
dist.barrier()
while not step or os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(0.1)
    dist.barrier()
    state.commit(step := step + 1)
"""


def buffers_of(agent):
    """Return the allocated bytes and the label of each of the agent's buffers."""
    found = []
    for path in Path(f"/proc/{agent.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:snapshot" in os.readlink(path):
                with path.open("rb") as file:
                    found.append((512 * path.stat().st_blocks, Buffer(file.fileno()).label))
    return found


@pytest.mark.long
def test_a_spare_allocates_and_fetches_early_and_the_others_wait_for_it(cluster):
    cluster.script = [cluster.write("train.py", SCRIPT)]
    cluster.policy(warm_start=False, timeouts={"hang": 5, "node_lost": 5})
    first, lost, spare = cluster.start_in_order("first", "lost", "spare")
    until(lambda: sum(size >= 20 * MIB for size, _ in buffers_of(spare)) == 4, "four buffers")
    lost.kill_node()
    until(lambda: any(label for _, label in buffers_of(spare)), "a snapshot before restore")
    (cluster.folder / "go").touch()
    assert (first.wait(), spare.wait()) == (0, 0)
    assert "waiting for rank 1, which has been fetching step" in first.output
    assert "round 3" not in first.output


@pytest.mark.parametrize(("room", "allocated"), [(1024, 4), (100, 0)])
def test_a_spare_leaves_memory_alone_if_it_is_short(monkeypatch, room, allocated):
    monkeypatch.setattr(memory, "available", lambda: (room * MIB, "this machine"))
    with contextlib.ExitStack() as stack:
        buffers = Node(stack, 0).buffers.all
        futures.wait(SpareBuffers([[one.fd for one in buffers]], MIB, MIB, [])._threads)
        assert sum(one.capacity > 0 for one in buffers) == allocated
