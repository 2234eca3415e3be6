"""`PET_AGENT` takes effect in launchers other than torchrun, or they say that it does not."""

import os
import signal
import sys

import pytest
import yaml
from torch.distributed.run import get_args_parser

from elastic_agent.launch.flags import from_another_launcher
from examples.local_etcd import free_port
from tests.support.cluster import BIN
from tests.support.observed import until_spare
from tests.support.training import COUNTER

ASKED = {"PET_AGENT": "resilient"}
WARNING = "PET_AGENT has no effect, and THIS JOB IS NOT PROTECTED"
FAILS_ONCE = """
import os, sys
print("got", sys.argv[1:], os.environ.get("ACCELERATE_MIXED_PRECISION"), os.environ["WORLD_SIZE"])
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


@pytest.mark.long
def test_accelerate_on_several_nodes_with_a_config_file_survives_a_worker_and_a_node(
    training, cluster
):
    port = free_port()
    cluster.endpoint, cluster.job_id = f"127.0.0.1:{port}", "default"
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU",
        "mixed_precision": "no",
        "use_cpu": False,
        "num_machines": 2,
        "num_processes": 2,
        "machine_rank": 0,
        "main_process_ip": "127.0.0.1",
        "main_process_port": port,
        "rdzv_backend": "static",
        "same_network": True,
    }
    cluster.write("accelerate.yaml", yaml.safe_dump(config))
    cluster.policy(placement={"reuse_after": 0})

    def start(rank):
        line = ["--config_file", "accelerate.yaml", "--machine_rank", str(rank), COUNTER]
        env = ASKED | {"PET_LOCAL_ADDR": "127.0.0.1"}
        return cluster.execute(BIN / "accelerate", "launch", *line, node=f"node{rank}", env=env)

    start(0), start(1)
    ranks = training.next_round()
    os.kill(ranks[1].pid, signal.SIGKILL)
    training.restarts()
    assert cluster.status()["budget_used"] == 1
    start(2)
    until_spare(cluster, "node2")
    cluster.on("node1").kill_node()
    assert training.restarts() > 0
    assert [entry.node for entry in training.ranks] == ["node0", "node2"]
    cluster.finish()
    assert all(WARNING not in agent.output for agent in cluster.agents)


@pytest.mark.long
def test_accelerate_takes_an_external_etcd_from_the_variables(training, cluster):
    line = ["--multi_gpu", "--num_machines", "2", "--num_processes", "2", "--machine_rank", "0"]
    line += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port()), COUNTER]
    env = ASKED | {"PET_LOCAL_ADDR": "127.0.0.1", "PET_RDZV_BACKEND": "etcd"}
    env |= {"PET_RDZV_ENDPOINT": cluster.endpoint, "PET_RDZV_ID": cluster.job_id}
    for node in "ab":
        cluster.execute(BIN / "accelerate", "launch", *line, node=node, env=env)
    training.next_round()
    assert {seat["node"] for seat in cluster.status()["seats"]} == {"a", "b"}
    cluster.finish()


@pytest.mark.parametrize(
    ("line", "got"),
    [
        pytest.param("accelerate launch --cpu", "['-x'] no 1", marks=pytest.mark.long),
        pytest.param(
            "python -m accelerate.commands.launch --multi_gpu --num_processes 2"
            " --main_process_port 0 --mixed_precision fp16",
            "['-x'] fp16 2",
            marks=[pytest.mark.long, pytest.mark.exhaustive],
        ),
        ("python -m torch.distributed.launch --master-port 0", "['--local-rank=0', '-x'] None 1"),
    ],
)
def test_the_job_is_restarted(cluster, line, got):
    program, *words = line.split()
    script = cluster.write("train.py", FAILS_ONCE)
    agent = cluster.execute(BIN / program, *words, script, "-x", env=ASKED)
    assert agent.wait() == 0
    agent.says("the job succeeded in round 2")
    assert f"got {got}" in agent.output


def test_a_program_that_calls_run_goes_on_after_it_whatever_it_has_imported_first(cluster):
    program = """
        import torch.distributed.elastic.rendezvous
        from torch.distributed.run import get_args_parser, run
        run(get_args_parser().parse_args(["--standalone", "train.py"]))
        print("afterwards")
    """
    cluster.write("train.py", FAILS_ONCE)
    agent = cluster.execute(sys.executable, cluster.write("own.py", program), env=ASKED)
    assert agent.wait() == 0
    agent.says("the job succeeded in round 2(.|\n)*afterwards")


ELASTIC_LAUNCH = """
from torch.distributed.launcher import LaunchConfig, elastic_launch
config = LaunchConfig(1, 1, 1, rdzv_backend="c10d", rdzv_endpoint="localhost:0", run_id="id")
elastic_launch(config, "true")()
"""
WORKER = """
import os, torch.distributed as dist
os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
dist.init_process_group("gloo")
"""


@pytest.mark.parametrize(
    ("program", "env"), [(ELASTIC_LAUNCH, ASKED), (WORKER, ASKED), (ELASTIC_LAUNCH + WORKER, {})]
)
def test_where_it_cannot_take_effect_that_is_said(cluster, program, env):
    agent = cluster.execute(sys.executable, cluster.write("own.py", program), env=env)
    assert agent.wait() == 0
    assert agent.output.count(WARNING) == bool(env)


@pytest.mark.parametrize(
    ("argv", "theirs", "env", "expected"),
    [
        ("", {}, {}, {"max_restarts": None, "node_rank": 0}),
        ("--max_restarts 0", {}, {"PET_MAX_RESTARTS": "7"}, {"max_restarts": 0}),
        ("--max-restarts=0", {}, {}, {"max_restarts": 0}),
        ("", {"max_restarts": 3}, {"PET_MAX_RESTARTS": "7"}, {"max_restarts": 3}),
        ("", {}, {"PET_MAX_RESTARTS": "0"}, {"max_restarts": 0}),
        ("", {"rdzv_backend": "c10d"}, {}, {"node_rank": None}),
        ("--rdzv_backend static", {}, {"PET_RDZV_BACKEND": "etcd"}, {"rdzv_backend": "static"}),
        ("", {"master_port": "123"}, {}, {"master_port": 123}),
    ],
)
def test_a_launchers_defaults_are_not_the_users_wish(monkeypatch, argv, theirs, env, expected):
    scripts = ["--max_restarts", "9"]
    args = get_args_parser().parse_args(["train.py", *scripts])
    vars(args).update(theirs)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    ours = from_another_launcher(args, ["launch", *argv.split(), "train.py", *scripts])
    assert {name: getattr(ours, name) for name in expected} == expected
