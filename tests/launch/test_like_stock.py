"""The same line under stock torchrun and under our agent gives the same to workers and to users."""

import json
import re

import pytest
import torch
from torch.distributed.run import get_args_parser

from elastic_agent.runtime.recovery.nccl import for_the_probe
from tests.support.cluster import until

SHOW = """
import json, os, sys
seen = {"env": dict(os.environ), "argv": sys.argv, "cwd": os.getcwd(), "name": __name__}
json.dump(seen, open(f"seen-{os.environ['RANK']}", "w"))
os.write(1, f"out {os.environ['RANK']}\\n".encode())
os.write(2, f"err {os.environ['RANK']}\\n".encode())
"""
# Their values differ from one run of stock to the next.
RANDOM = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
FOR_NCCL = [*for_the_probe({}, torch.__version__, torch.distributed.is_nccl_available())]
if torch.distributed.is_nccl_available():
    FOR_NCCL.append("TORCH_NCCL_ASYNC_ERROR_HANDLING")
FOR_THE_AGENT = ("TORCHRUN_RESILIENT_KEEPER", "TORCHRUN_RESILIENT_NODE")
FOR_TRACKERS = ("TORCHRUN_RESILIENT_RUN_ID", "WANDB_RUN_ID", "WANDB_RESUME")
FLAGS = set(get_args_parser()._option_string_actions)


def observe(cluster, agent, flags, env):
    common = [
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--max-restarts",
        2,
        "--nproc-per-node",
        2,
    ]
    launched = cluster.torchrun(*agent, *common, "--log-dir", "logs", *flags, env=env)
    assert launched.wait() == 0
    workers = [json.loads((cluster.folder / f"seen-{rank}").read_text()) for rank in range(2)]
    for worker in workers:
        worker["env"] |= {name: bool(worker["env"][name]) for name in RANDOM}
        for name in (*FOR_THE_AGENT, *FOR_NCCL, *FOR_TRACKERS):
            worker["env"].pop(name, None)
    [logs] = (cluster.folder / "logs").iterdir()
    files = {
        str(path.relative_to(logs)): sorted(path.read_text().splitlines())
        for path in logs.rglob("*")
        if path.is_file()
    }
    (cluster.folder / "logs").rename(cluster.folder / f"logs-{len(agent)}")
    return workers, files, sorted(re.findall(r"(?m)^(?:\S*:)?(?:out|err) \d$", launched.output))


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("show.py a ${local_rank}", {}),
        ("-m show b", {"PET_ROLE": "learner", "PYTHONPATH": "/opt/lib"}),
        ("--no-python python show.py", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}),
        ("--run-path show.py c", {}),
        ("--redirects 0:1,1:2 show.py", {}),
        ("--tee 3 --role r show.py", {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank}>:"}),
        ("--tee 3 --local-ranks-filter 1 --logs-specs default show.py", {}),
        ("--tee 3 --duplicate-stdout-filters out --duplicate-stderr-filters none show.py", {}),
        ("--virtual-local-rank show.py", {"CUDA_VISIBLE_DEVICES": "4,6"}),
        ("--monitor-interval 0.2 --start-method fork --signals-to-handle SIGUSR1 show.py", {}),
    ],
)
def test_workers_logs_and_console_are_as_under_stock(cluster, flags, env):
    if unknown := {word for word in flags.split() if word.startswith("--")} - FLAGS:
        pytest.skip(f"this torch has no {unknown.pop()}")
    cluster.write("show.py", SHOW)
    cluster.env["PYTHONUNBUFFERED"] = ""
    stock = observe(cluster, [], flags.split(), env)
    assert observe(cluster, ["--agent", "resilient"], flags.split(), env) == stock


def test_a_recorded_error_is_read_and_passed_on_in_torchs_format(cluster):
    script = """
        from torch.distributed.elastic.multiprocessing.errors import record
        import os
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        record(lambda: {}["only in the file"])()
    """
    line = ["--agent", "resilient", "--max-restarts", 0, cluster.write("fail.py", script)]
    agent = cluster.torchrun(*line, env={"TORCHELASTIC_ERROR_FILE": "error.json"})
    assert agent.wait() == 1
    agent.says("the job failed: .*KeyError: 'only in the file'")
    assert (
        "only in the file"
        in json.loads((cluster.folder / "error.json").read_text())["message"]["message"]
    )


def test_stock_torchrun_can_use_our_rendezvous(cluster):
    line = cluster.arguments("--rdzv-backend", "etcd-v3", "--max-restarts", 3)[2:]
    a, b = (cluster.torchrun(*line, node=node) for node in "ab")
    cluster.until_noted("started", 2)
    cluster.has_zombies = True  # Stock counts restarts on each node, and leaves orphans.
    spare = cluster.torchrun(*line, node="c")
    until(lambda: cluster.status()["spares"])
    b.kill_node()
    second = cluster.until_noted("started", 4)[2:]
    assert {(w.node, w.world_size) for w in second} == {("a", 2), ("c", 2)}
    cluster.finish(a, spare)
