"""Hangs of real gloo ranks. One job meets several kinds, each in a round of its own."""

import json
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.cluster import until
from tests.support.observed import ended_round, history, until_finished

SCRIPT = """
import ctypes, json, os, signal, sys, time
from datetime import timedelta
import torch, torch.distributed as dist
import elastic_agent

RANK, ROUND = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
kind, culprit = [*json.loads(sys.argv[1]), ("healthy", -1)][ROUND - 1]

def note(what):
    with open("journal", "a") as journal:
        journal.write(json.dumps({"what": what, "round": ROUND, "time": time.monotonic()}) + "\\n")

def stuck_here(how):
    note("last progress")
    if RANK != culprit and culprit is not None:
        return
    if how == "gil":  # in a call that the signal for its stacks does not end
        mutex = ctypes.create_string_buffer(64)
        while True:
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    if how == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(999)

note("began")
if kind == "init":
    stuck_here("sleep")
dist.init_process_group("gloo", timeout=timedelta(seconds=int(sys.argv[2])))
for step in range(4):
    if step == 2 and kind in ("sleep", "gil", "stop"):
        stuck_here(kind)
    if kind == "healthy":
        time.sleep(float(sys.argv[3]) if step < 2 else 0)
        for _ in range(int(sys.argv[4]) if (step, RANK) == (2, 0) else 0):
            time.sleep(1)
            elastic_agent.heartbeat()
    dist.all_reduce(torch.ones(1))
if kind == "exit":
    stuck_here("sleep")
dist.destroy_process_group()
"""


def causes(cluster, hangs, *, group_timeout=600, step=0, beats=0):
    """Run the job to its end. Return its rounds that were restarted."""
    cluster.script = [
        cluster.write("hang.py", SCRIPT),
        json.dumps(hangs),
        group_timeout,
        step,
        beats,
    ]
    agents = [cluster.start(node, "--node-rank", seat) for seat, node in enumerate("ab")]
    for number in range(len(hangs)):
        ended_round(cluster, number + 1)
    assert [agent.wait() for agent in agents] == [0, 0]
    rounds = history(cluster)["rounds"]
    assert len(rounds) == len(hangs) + 1
    return [entry["cause"] for entry in rounds[:-1]]


def test_a_rank_that_holds_the_gil_is_named_with_its_stack(cluster):
    cluster.policy(timeouts={"hang": "5s"})
    [cause] = causes(cluster, [("gil", 1)])
    assert (cause["kind"], cause["rank"], cause["node"]) == ("hang", 1, "b")
    assert "held the GIL" in cause["error"] and "stuck_here" in cause["detail"]


@pytest.mark.long
def test_each_kind_of_hang_is_restarted_with_its_culprit_and_slow_work_is_not(cluster):
    hangs = [("sleep", 1), ("gil", 2), ("stop", 3), ("init", 0), ("exit", 2), ("sleep", None)]
    cluster.workers = 2
    cluster.policy(timeouts={"hang": "5s"}, max_restarts=9)
    found = causes(cluster, hangs, step=4, beats=7)
    assert [(cause["kind"], cause["rank"]) for cause in found] == [("hang", r) for _, r in hangs]
    assert [cause["node"] for cause in found] == ["a", "b", "b", "a", "b", None]
    assert "held the GIL" in found[1]["error"] and "was stopped" in found[2]["error"]
    for cause in found[:2] + found[3:]:
        assert "stuck_here" in cause["detail"]
    saved = Path(re.search(r"stacks are in (.*)", found[0]["detail"])[1])
    assert "all_reduce" in (saved.parent.parent / "0" / "stacks.txt").read_text()


SLOW_TO_EXIT = """
import elastic_agent
class Context:
    def __del__(self, sleep=time.sleep):
        sleep(3)
elastic_agent.heartbeat()
if RANK == 0:
    time.sleep(3)
    context = Context()
    elastic_agent.heartbeat()
    sys.exit(0)
"""


def test_a_workers_last_step_and_its_exit_are_progress(cluster):
    """Rank 0 exits too soon after its last step to be asked. Rank 1 is idle all along."""
    cluster.opening(SLOW_TO_EXIT)
    cluster.policy(timeouts={"hang": "5s"}, warm_start=False)
    a, b = cluster.start_in_order("a", "b")
    until_finished(cluster, 0)
    cluster.finish(a, b)
    assert cluster.status()["restarts"] == 0


@pytest.mark.long
@pytest.mark.exhaustive
def test_when_the_backends_own_timeout_fires_the_counters_still_name_the_culprit(cluster):
    cluster.workers = 2
    found = causes(cluster, [("sleep", 2), ("init", 1)], group_timeout=15)
    blamed = [(cause["kind"], cause["rank"], cause["node"]) for cause in found]
    assert blamed == [("hang", 2, "b"), ("hang", 1, "a")]


# As NCCL may, it leaves a collective that is past its timeout standing.
SLOW_TO_TIME_OUT = """
import os, sys, time
import torch, torch.distributed as dist

native, dump = torch._C._distributed_c10d, torch._C._distributed_c10d._dump_fr_trace_json
native._dump_fr_trace_json = lambda *how: dump(*how).replace(b":1800000", b":4000")
sys.modules["_resilient_probe"].LONG_WAIT = 1
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if os.environ["TORCHELASTIC_RESTART_COUNT"] + os.environ["RANK"] == "01":
    time.sleep(999)
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


@pytest.mark.skipif(
    metadata.version("torch").startswith(("2.6.", "2.7.")), reason="its gloo has no flight recorder"
)
def test_by_default_the_agent_applies_a_groups_timeout_that_the_backend_does_not(cluster):
    cluster.script = [cluster.write("hang.py", SLOW_TO_TIME_OUT)]
    a, b = cluster.start_in_order("a", "b")
    a.says("stopping round 1: .*rank 0 waited .* in a collective")
    assert [a.wait(), b.wait()] == [0, 0]
    cause = history(cluster)["rounds"][0]["cause"]
    assert (cause["kind"], cause["rank"], cause["node"]) == ("hang", 1, "b")


def test_a_long_quiet_is_logged_with_the_stacks_and_notified_and_kills_nothing(cluster):
    cluster.policy(
        timeouts={"hang": "never"}, notify=["sh", "-c", "cat >> events"], warm_start=False
    )
    script = """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        def evaluate():
            while not os.path.exists("go"):
                time.sleep(0.1)
        evaluate()
        while not os.path.exists("finish"):
            dist.barrier()
            time.sleep(0.1)
    """
    main = "from rendezvous.core import hangs; from elastic_agent.cli.main import main\n"
    main += "hangs.STALLED_AFTER = 2; raise SystemExit(main())"
    agent = cluster.execute(
        sys.executable, "-c", main, "run", "--standalone", cluster.write("slow.py", script)
    )
    agent.says("no rank has made progress for 2 s(.|\n)*in evaluate")
    cluster.write("go", "")
    until(lambda: '"resumed"' in (cluster.folder / "events").read_text())
    cluster.finish(agent)
    assert '"stalled"' in (cluster.folder / "events").read_text()
    agent.says("after 0 restarts")


def test_the_probe_leaves_a_workers_children_alone_and_a_heartbeat_elsewhere_does_nothing(cluster):
    child = "import sys, os, elastic_agent; elastic_agent.heartbeat()\n"
    child += "print('child', '_resilient_probe' in sys.modules, len(os.listdir('/proc/self/task')))"
    cluster.opening(f"""
        import subprocess, threading
        subprocess.run([sys.executable, "-c", {child!r}])
        if os.fork() == 0:
            print("fork", len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        os.wait()
        print("threads", threading.active_count(), "_resilient_probe" in sys.modules)
    """)
    cluster.size = 1
    agent = cluster.start("a")
    for line in ("child False 1", "fork 1", "threads 1 True"):
        agent.says(line)


def test_a_request_for_stacks_does_not_kill_a_worker_that_is_exiting(cluster):
    cluster.size = 1
    cluster.opening("import faulthandler; faulthandler.unregister(61); os.kill(os.getpid(), 61)")
    cluster.finish(cluster.start("a"))
    assert cluster.status()["restarts"] == 0
