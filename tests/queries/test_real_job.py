"""`resilient stacks` and `logs` on real agents and workers."""

import json
import signal
import socket
import sys

import psutil
import pytest

from elastic_agent import JobClient
from examples.local_etcd import free_port
from rendezvous.errors import ResilientError
from tests.security.test_servers import static
from tests.support.cluster import PUPPET, until

OPENING = r"""
import ctypes

def wait_for_peers():
    note("ready"); time.sleep(1000)

def hold_the_gil():
    mutex, lock = ctypes.create_string_buffer(64), ctypes.PyDLL(None).pthread_mutex_lock
    note("ready"); lock(mutex); lock(mutex)

print(*(f"line {n} of rank {RANK}" for n in range(30)), sep="\n", flush=True)
print("\x1b]0;title\x07\n\r 10%\r 20%", end="", file=sys.stderr, flush=True)
if RANK in (1, 6):
    sys.exit(0)
hold_the_gil() if RANK in (2, 5) else wait_for_peers()
"""


def summaries(stacks):
    return {group["ranges"]: group["summary"] for group in stacks["groups"]}


def test_one_job_from_its_first_round_to_its_end(cluster, monkeypatch):
    wrapper = f'[ "$RANK" = 7 ] && exec sleep 1000; {sys.executable} {PUPPET}; '
    wrapper += '[ "$RANK" = 6 ] || { touch outlived; exec sleep 1000; }'
    cluster.workers, cluster.script = 4, ["--no-python", "sh", "-c", wrapper]
    cluster.opening(OPENING)
    cluster.policy(timeouts={"stop_grace": "0.1s", "crash_grace": "0.1s"})
    [a] = cluster.start_in_order("a")
    b = cluster.start("b", "--redirects", "1", "--tee", "2", "--log-dir", "logs")
    client = JobClient(cluster.endpoint, cluster.job_id)
    ready = {worker.rank: worker for worker in cluster.until_noted("ready", 5)}
    psutil.Process(ready[3].pid).suspend()
    until((cluster.folder / "outlived").exists, "rank 1's Python to exit")
    until(lambda: client.logs(6)["ended"], "rank 6 to exit")

    stacks = client.stacks()
    assert summaries(stacks) == {
        "1": "its Python has exited",
        "3": "is stopped by a signal or a debugger",
        "6": "exited with code 0",
        "7": "has no probe: it is not Python, is still starting, or cannot reach its agent",
        "2, 5": "holds the GIL, in hold_the_gil (opening.py:9)",
        "0, 4": "in wait_for_peers (opening.py:5)",
    }
    assert [group["nodes"] for group in stacks["groups"][-2:]] == [["a", "b"]] * 2
    assert not any(group["other_threads"] for group in stacks["groups"])
    code, output = cluster.resilient("stacks", "--rank", "4", "--json")
    assert (code, list(summaries(json.loads(output)))) == (0, ["4"])

    for rank, node in (1, "a"), (5, "b"):
        assert cluster.resilient("logs", "--rank", str(rank), "-n", "2") == (
            0,
            f"rank {rank} on {node}, round 1: running\n"
            f"--- stdout ---\nline 28 of rank {rank}\nline 29 of rank {rank}\n"
            "--- stderr ---\n\\x1b]0;title\\x07\n 20%\n",
        )
    for command in "stacks", "logs":
        for rank in "8", "-1":
            code, output = cluster.resilient(command, "--rank", rank)
            assert (code, "Its ranks are 0 to 7." in output) == (2, True)
        for variable, problem in ("RESILIENT_KEY", "is another one"), ("HOME", "none was found"):
            with monkeypatch.context() as patch:
                patch.setenv(variable, str(cluster.folder))
                code, output = cluster.resilient(command, "--rank", "0")
            assert (code, problem in output, "RESILIENT_KEY_FILE" in output) == (1, True, True)
    assert cluster.resilient("logs", "--rank", "0", "--lines", "0")[0] == 2
    assert cluster.status()["restarts"] == 0

    b.signal(signal.SIGSTOP)
    code, output = cluster.resilient("stacks")
    assert code == 1
    assert "rank 0 on a: in wait_for_peers" in output
    assert output.endswith(
        "ranks 4-7: the agent on b did not answer within 5 s, and may be frozen.\n"
    )

    b.kill_node()
    until(lambda: cluster.status()["phase"] == "waiting", "the job to wait for a node")
    with pytest.raises(ResilientError, match="no round is running"):
        client.stacks()
    logs = client.logs(0, lines=1)
    assert (logs["round"], logs["ended"]) == (1, "was ended by its agent")
    assert logs["stdout"] == ["line 29 of rank 0"]
    with pytest.raises(ResilientError, match="The agent on b has left the job"):
        client.logs(4)

    client.stop(wait=True)
    with pytest.raises(ResilientError, match="has ended"):
        client.logs(0)
    assert "Traceback" not in a.output


@pytest.mark.exhaustive
def test_with_an_embedded_etcd_a_warm_worker_has_the_same_stack_as_a_cold_one(cluster):
    port = free_port()
    cluster.opening("__import__('elastic_agent').heartbeat(); note('ready'); time.sleep(1000)")
    for rank in range(2):
        static(cluster, port, rank)
    cluster.until_noted("ready", 2)
    client = JobClient(f"127.0.0.1:{port}", cluster.job_id)
    [cold] = client.stacks()["groups"]
    until(lambda: all(seat["warm"] for seat in client.status()["seats"]), "the fork servers")
    client.restart()
    cluster.until_noted("ready", 4)
    assert client.stacks()["groups"] == [cold]
    assert client.logs(1)["round"] == 2


@pytest.mark.exhaustive
def test_an_agent_with_another_key_is_named_and_the_others_are_shown(cluster):
    cluster.start("a", "--node-rank", "0")
    cluster.start("b", "--node-rank", "1", env={"RESILIENT_KEY": "another"})
    cluster.round(1)
    stacks = JobClient(cluster.endpoint, cluster.job_id).stacks()
    assert list(summaries(stacks)) == ["0"]
    [silent] = stacks["unanswered"]
    assert (silent["node"], "job key" in silent["reason"]) == ("b", True)


def test_without_an_etcd_the_error_says_which_jobs_have_none():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ResilientError, match="--standalone"):
            JobClient(f"127.0.0.1:{closed.getsockname()[1]}", "job").stacks()
