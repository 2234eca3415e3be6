"""A mistake in the script ends the job soon, and is shown once. Other errors get the budget."""

import os
import pty
import re

import pytest

from tests.support.cluster import BIN
from tests.support.observed import history

GROUP = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"


def run(cluster, script, *flags, arguments=()):
    line = ["--agent", "resilient", "--standalone", "--nproc-per-node", 2, *flags]
    return cluster.torchrun(*line, cluster.write("train.py", script), *arguments)


@pytest.mark.parametrize(
    ("script", "first_line", "error"),
    [
        ("def f(): modle\nf()", "Traceback", "NameError: name 'modle'"),
        (f"{GROUP}modle", "Traceback", "NameError: name 'modle'"),
        ("x = (", 'train.py", line 1', "SyntaxError: '(' was never closed"),
        ("if 1:\npass", 'train.py", line 2', "IndentationError: expected an indented block"),
        (
            "import argparse; argparse.ArgumentParser().parse_args()",
            "usage: ",
            "train.py: error: unrecognized arguments: --rl",
        ),
    ],
    ids=["typo", "typo in a group", "syntax", "indentation", "argparse"],
)
def test_a_mistake_is_tried_twice_and_shown_once(cluster, script, first_line, error):
    agent = run(cluster, script, arguments=["--rl"])
    assert agent.wait() == 1
    agent.says(f"the job failed: round 2 ended: .*{re.escape(error)}.*Fix the script")
    assert agent.output.count(first_line) == 1


def test_log_files_get_every_traceback_and_then_the_report_has_one(cluster):
    agent = run(cluster, "modle", "--log-dir", "logs", "--redirects", 3)
    assert agent.wait() == 1
    assert agent.output.count("Traceback") == 1
    logs = cluster.folder.glob("logs/*/attempt_*/*/stderr.log")
    attempts = {log.parents[1].name for log in logs if "Traceback" in log.read_text()}
    assert attempts == {"attempt_0", "attempt_1"}


def test_every_node_shows_it_once(cluster):
    # The signal could otherwise end the slower node's worker in the middle of its traceback.
    script = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); modle"
    cluster.script = [cluster.write("train.py", script)]
    for agent in [cluster.start(node) for node in "ab"]:
        assert agent.wait() == 1
        assert agent.output.count("Traceback") == 1
    assert (cluster.status()["phase"], len(history(cluster)["rounds"])) == ("failed", 2)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("modle", ["--max-restarts", 5]),
        ("class Away(OSError): ...\nraise Away('no answer')", []),
        ("try: open('absent')\nexcept OSError as error: raise ValueError(1) from error", []),
        ("import elastic_agent; elastic_agent.heartbeat(); modle", []),
        (f"{GROUP}dist.barrier(); dist.destroy_process_group(); modle", []),
        ("modle", ["--no-python", "python", "-I"]),
    ],
    ids=["a budget", "OSError", "its cause", "heartbeat", "collective", "no probe"],
)
def test_any_other_error_gets_a_second_restart(cluster, script, flags):
    run(cluster, script, *flags).says("Restart 2 of 5")


def test_a_job_that_has_once_trained_keeps_its_budget(cluster):
    cluster.size = 1
    cluster.opening("if ROUND == 1: import elastic_agent; elastic_agent.heartbeat()\nmodle")
    agent = cluster.start("a")
    assert agent.wait() == 1
    status = cluster.status()
    assert (status["phase"], status["budget_used"], status["budget"]) == ("failed", 5, 5)
    assert len(history(cluster)["rounds"]) == 6


@pytest.mark.parametrize(
    "script",
    ["breakpoint()\nprint(1)", "import pdb, sys; sys.excepthook = lambda *_: pdb.pm()\n1 / 0"],
    ids=["breakpoint", "post mortem"],
)
@pytest.mark.parametrize("agent_flags", [[], ["--agent", "resilient"]], ids=["stock", "ours"])
def test_leaving_pdb_ends_the_job(cluster, script, agent_flags):
    keyboard, terminal = pty.openpty()
    line = [BIN / "torchrun", *agent_flags, "--standalone", cluster.write("train.py", script)]
    agent = cluster.execute(*line, stdin=terminal)
    agent.says(r"\(Pdb\)")
    os.write(keyboard, b"q\ny\n")
    assert agent.wait() == 1
    assert agent.output.count("(Pdb)") == 1
    assert not agent_flags or "No restart: the user quit pdb" in agent.output
    os.close(keyboard), os.close(terminal)
