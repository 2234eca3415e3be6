"""Signals, terminals and PID 1."""

import os
import pty
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.cluster import BIN, PUPPET, until
from tests.support.observed import cause_of
from tests.support.processes import is_dead

NOTE_SIGNALS = """
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, lambda number, _: note("signal", number=number))
note("ready")
"""


def test_a_planned_stop_reaches_all_ranks_and_gives_them_their_grace(cluster):
    cluster.opening(NOTE_SIGNALS)
    _, b, _ = cluster.start_in_order("a", "b", "c")
    cluster.until_noted("ready", 2)
    b.signal(signal.SIGTERM)
    assert [entry.number for entry in cluster.until_noted("signal", 2)] == [15, 15]
    for worker in cluster.round(1):
        cluster.order(worker, "time.sleep(3); note('saved'); sys.exit(0)")
    assert b.wait() == 143
    assert cluster.nodes(2) == ["a", "c"]
    assert len(cluster.journal("saved")) == 2
    assert cause_of(cluster, 1, "kind", "node") == ("preempted", "b")
    assert cluster.status()["budget_used"] == 0


def test_a_signal_to_handle_is_passed_on_and_the_shutdown_timeout_ends_the_grace(cluster):
    if "--signals-to-handle" not in subprocess.getoutput(f"{BIN}/torchrun --help"):
        pytest.skip("this torch has no --signals-to-handle")
    cluster.opening(NOTE_SIGNALS)
    cluster.env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "1"
    cluster.flags = ["--signals-to-handle", "SIGTERM,SIGUSR1"]
    a, _ = cluster.start_in_order("a", "b")
    cluster.until_noted("ready", 2)
    a.signal(signal.SIGUSR1)
    assert a.wait() == 128 + signal.SIGUSR1
    assert [entry.number for entry in cluster.journal("signal")] == [signal.SIGUSR1] * 2


def test_a_killed_agent_leaves_no_worker_and_none_of_their_children(cluster):
    cluster.opening("os.system('setsid sleep 999 &'); note('ready')")
    a, _ = cluster.start_in_order("a", "b")
    cluster.until_noted("ready", 2)
    until(lambda: "sleep" in [process.name() for process in a.family()])
    family = a.family()
    a.signal(signal.SIGKILL)
    until(lambda: all(map(is_dead, family)))


@pytest.mark.parametrize("endpoint", [None, "127.0.0.1:1"], ids=["for seats", "for etcd"])
def test_a_wait_yields_to_a_signal(cluster, endpoint):
    cluster.endpoint = endpoint or cluster.endpoint
    agent = cluster.start("a")
    agent.says("joined job|Trying for up to")
    agent.signal(signal.SIGINT)
    assert agent.wait() == 130


def test_in_a_terminal_ctrl_c_stops_and_a_second_one_kills(cluster):
    cluster.opening(NOTE_SIGNALS + "note('terminal', is_one=sys.stdout.isatty())")
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "start_new_session": False}
    agent = cluster.execute(
        "setsid",
        "-c",
        BIN / "resilient",
        "run",
        "--standalone",
        PUPPET,
        **streams,
    )
    assert cluster.until_noted("terminal")[0].is_one
    os.write(ours, b"\x03")
    assert [entry.number for entry in cluster.until_noted("signal")] == [signal.SIGINT]
    os.write(ours, b"\x03")
    assert agent.wait() == 130
    agent.says("interrupted again")
    os.close(ours), os.close(theirs)


def test_under_nohup_a_hangup_changes_nothing(cluster):
    agent = cluster.execute("nohup", BIN / "resilient", "run", "--standalone", PUPPET)
    cluster.until_noted("started")
    agent.signal(signal.SIGHUP)
    cluster.finish(agent)


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(cluster):
    namespace = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"], check=False).returncode:
        pytest.skip("this user may not make a PID namespace")
    outer = cluster.execute(
        *namespace,
        "sh",
        "-c",
        'sleep 999 & exec "$@"',
        "sh",
        BIN / "resilient",
        "run",
        "--standalone",
        PUPPET,
    )
    cluster.until_noted("started")
    [init] = outer.process.children()
    [orphan] = (child for child in init.children() if child.name() == "sleep")
    orphan.kill()
    until(lambda: not psutil.pid_exists(orphan.pid))
    init.terminate()
    assert outer.wait() == 143
