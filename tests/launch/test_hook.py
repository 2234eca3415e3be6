"""The real torchrun, from a shell."""

import json
import subprocess
import sys

import pytest

from tests.support.cluster import BIN

ARGV = """
import json, os, sys
json.dump([sys.argv[1:], os.environ.get("PET_AGENT")], open("seen", "w"))
"""
ODD = ["--", "--agent", "other", "--nnodes=3", "--n", "", "-h", "a b", "$$", "\udcff", "--"]


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ([BIN / "torchrun", "--agent", "resilient"], {}),
        ([sys.executable, "-m", "torch.distributed.run", "--agent=resilient"], {}),
        ([BIN / "torchrun"], {"PET_AGENT": "resilient"}),
        ([BIN / "resilient", "run"], {}),
    ],
    ids=["torchrun", "module", "variable", "resilient run"],
)
def test_each_way_to_launch_passes_the_scripts_arguments_on_byte_for_byte(cluster, command, env):
    agent = cluster.execute(*command, cluster.write("argv.py", ARGV), *ODD, env=env)
    assert agent.wait() == 0
    agent.says("the job succeeded")
    assert json.loads((cluster.folder / "seen").read_text()) == [ODD, None]


def test_without_the_flag_torchrun_is_stock_and_loads_only_the_hook(cluster):
    script = cluster.write("argv.py", ARGV)
    line = ["-X", "importtime", "-m", "torch.distributed.run", "--master-port", "0", script]
    agent = cluster.execute(sys.executable, *line, "--agent", "resilient")
    assert agent.wait() == 0
    assert "[resilient" not in agent.output
    ours = {line.split()[-1] for line in agent.output.splitlines() if " elastic_agent" in line}
    assert ours <= {
        "elastic_agent",
        "elastic_agent.hook",
        "elastic_agent.launch",
        "elastic_agent.launch.flags",
    }
    assert "--agent" not in subprocess.getoutput(f"{BIN}/torchrun --help")


def test_an_unknown_agent_is_an_error(cluster):
    agent = cluster.torchrun("--agent", "resilent", "train.py")
    assert agent.wait() == 2
    agent.says("no agent named 'resilent'. Use --agent resilient")


def test_on_another_system_the_hook_only_says_that_it_needs_linux(cluster):
    program = """
        import sys
        from torch.distributed.run import get_args_parser, main
        get_args_parser().parse_args(["train.py", "--agent"])
        sys.platform = "darwin"
        main(["--agent", "resilient", "train.py"])
    """
    agent = cluster.execute(sys.executable, cluster.write("other.py", program))
    assert agent.wait() == 2
    agent.says("needs Linux")
