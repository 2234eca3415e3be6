"""Errors that hide their culprit or their text, and errors that are on every node."""

import pytest

from tests.support.cluster import until
from tests.support.observed import ended_round, history

CHECKPOINT_ERROR = """
import atexit, time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp

class Writer(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() == 1:
            atexit.register(time.sleep, 0.5)  # so that rank 0 is the first to be reported
            raise OSError(5, "Input/output error", "/scratch/__1_0.distcp")
        return super().write_data(plan, planner)

dist.init_process_group("gloo")
dcp.save({f"weight{dist.get_rank()}": torch.ones(3)}, storage_writer=Writer("checkpoint"))
"""


@pytest.mark.long
def test_a_checkpoint_that_raises_on_every_rank_is_blamed_on_the_one_that_failed(cluster):
    cluster.script = [cluster.write("script.py", CHECKPOINT_ERROR)]
    cluster.policy(max_restarts=0)
    agents = cluster.start_in_order("a", "b")
    assert [agent.wait() for agent in agents] == [1, 1]
    cause = ended_round(cluster, 1)["cause"]
    assert (cause["node"], cause["rank"]) == ("b", 1)
    assert cause["error"].startswith("OSError: [Errno 5] Input/output error")


@pytest.mark.parametrize("holds", ["thread", "exit hook"])
def test_a_script_that_has_raised_is_restarted_although_its_process_lives_on(cluster, holds):
    cluster.start_in_order("a", "b")
    keep = {
        "thread": "threading.Thread(target=time.sleep, args=[999]).start()",
        "exit hook": "atexit.register(time.sleep, 999)",
    }[holds]
    cluster.order(cluster.round(1)[1], f"import atexit, threading; {keep}; raise KeyError('lr')")
    cluster.round(2)
    cause = ended_round(cluster, 1)["cause"]
    assert (cause["rank"], cause["exit_code"], cause["error"]) == (1, 1, "KeyError: 'lr'")
    assert history(cluster)["time_lost"] >= 5
    cluster.finish()


@pytest.mark.parametrize("filler", ["'x' * 90_000", "'\\nstep 5 loss 2' * 9000"])
def test_a_very_long_message_keeps_its_start(cluster, filler):
    cluster.policy(rules=[{"when": {"stderr": "a bad batch"}, "action": "fail_job"}])
    agents = cluster.start_in_order("a", "b")
    cluster.order(cluster.round(1)[1], f"raise ValueError('a bad batch ' + {filler})")
    assert [agent.wait() for agent in agents] == [1, 1]
    cause = ended_round(cluster, 1)["cause"]
    assert cause["error"].startswith("ValueError: a bad batch")
    assert cause["detail"].startswith("Traceback")


def test_start_up_output_is_not_the_error_of_a_killed_worker(cluster):
    _, b = cluster.start_in_order("a", "b")
    lines = (
        "from elastic_agent.boot._resilient_notice import notice; notice('hello.')",
        "os.write(2, b'\\rLoading: 100%|##| 4/4 [00:01<00:00, 3it/s, failed=0]\\n')",
        "os.kill(os.getpid(), 9)",
    )
    cluster.order(cluster.round(1)[1], "; ".join(lines))
    cluster.round(2)
    cause = ended_round(cluster, 1)["cause"]
    assert (cause["signal"], cause["error"], cause["detail"]) == (9, "", "")
    b.says(r"\[resilient [-0-9]+ [:.0-9]+ b rank 1\] hello\.")
    cluster.finish()


def test_a_health_check_that_fails_everywhere_is_waited_out(cluster):
    cluster.policy(health_check=["sh", "-c", "test ! -e away || { echo no /shared; exit 1; }"])
    away = cluster.write("away", "")
    agents = cluster.start_in_order("a", "b", "c")
    until(lambda: len(cluster.status()["unfit"]) == 3)
    until(lambda: "health check to pass" in cluster.status()["waiting_for"])
    assert all("no /shared" in entry["reason"] for entry in cluster.status()["unfit"])
    away.unlink()
    cluster.round(1)
    assert cluster.status()["excluded"] == []
    cluster.finish(*agents)


def test_an_error_on_all_nodes_right_after_training_gets_a_pause(cluster):
    cluster.opening("time.sleep(5 if ROUND == 1 else RANK / 2); open('shared/data')")
    cluster.start_in_order("a", "b")
    second = ended_round(cluster, 2)
    assert "FileNotFoundError" in second["cause"]["error"]
    assert cluster.status()["budget_used"] == 2
    assert "after a pause of 10 s" in second["outcome"]
