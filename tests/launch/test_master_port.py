"""A script may name the launch line's own master address, where stock has its store."""

import pytest

from examples.local_etcd import free_port

# Each round fails at its end, until all the ways have been tried.
SCRIPT = """
import datetime, os, sys, torch, torch.distributed as dist
ways, port = sys.argv[1].split(","), int(sys.argv[2])
way = ways[int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
place = {"rank": int(os.environ["RANK"]), "world_size": 2}
if way == "url":
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", **place)
elif way == "variables":
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
    dist.init_process_group("gloo")
else:
    store = dist.TCPStore("localhost", port, 2, False, datetime.timedelta(seconds=99))
    dist.init_process_group("gloo", store=store, **place)
total = torch.ones(1)
dist.all_reduce(total)
print(f"{way} gives {int(total)}")
dist.barrier()
dist.destroy_process_group()
sys.exit(way != ways[-1])
"""
OURS = ["--agent", "resilient"]


@pytest.mark.parametrize(
    ("agent", "backend", "ways"),
    [
        (OURS, "static", "url,variables,store"),
        pytest.param(OURS, "c10d", "url,variables,store", marks=pytest.mark.long),
        ([], "static", "url"),
        pytest.param([], "static", "variables", marks=[pytest.mark.long, pytest.mark.exhaustive]),
        pytest.param([], "static", "store", marks=[pytest.mark.long, pytest.mark.exhaustive]),
    ],
)
def test_on_two_nodes(cluster, agent, backend, ways):
    port, script = free_port(), cluster.write("train.py", SCRIPT)

    def start(rank):
        where = ["--master-addr", "127.0.0.1", "--master-port", port, "--node-rank", rank]
        if backend == "c10d":
            where = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
        return cluster.torchrun(*agent, "--nnodes", 2, *where, script, ways, port, node=f"n{rank}")

    for node in [start(0), start(1)]:
        assert node.wait() == 0
        assert all(f"{way} gives 2" in node.output for way in ways.split(","))


def test_on_one_node_with_c10d_where_nothing_has_that_port(cluster):
    port, script = free_port(), cluster.write("train.py", SCRIPT)
    where = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"localhost:{port}"]
    assert cluster.torchrun(*OURS, "--nproc-per-node", 2, *where, script, "url", port).wait() == 0
