"""The account of real jobs, against the journal in which their workers note each step."""

import json
import signal
import time
from collections import defaultdict

import pytest

from tests.support.cluster import until
from tests.support.dashboard import get, scrape, serve
from tests.support.observed import history, until_event
from tests.support.training import COUNTER

pytestmark = pytest.mark.long

# The workers are looked at twice a second, and a job with no agent was last seen a second earlier.
ERROR = 2.5
LONG = 3 * ERROR
STEPS = """
    import threading
    import elastic_agent

    def train():
        while not os.path.exists(f"stall-{ROUND}"):
            elastic_agent.heartbeat()
            note("committed")
            time.sleep(0.1)

    threading.Thread(target=train, daemon=True).start()
"""


def steps(cluster, round_):
    """When the gang made its first and its last step of a round."""
    times = defaultdict(list)
    for entry in cluster.journal("committed"):
        if entry.round == round_:
            times[entry.rank].append(entry.time)
    if len(times) < cluster.size:
        return 0, 0
    return max(min(own) for own in times.values()), min(max(own) for own in times.values())


def trained(cluster, round_):
    first, last = steps(cluster, round_)
    return last - first


def train(cluster, round_, seconds=LONG / 2):
    until(lambda: trained(cluster, round_) > seconds, f"round {round_} to train")


def start(cluster, **policy):
    cluster.policy(warm_start=False, **policy)
    cluster.opening(STEPS)
    cluster.start_in_order("a", "b")
    train(cluster, 1)


def let_time_pass(cluster):
    """Return the seconds since the last step."""
    until(lambda: time.monotonic() - steps(cluster, 1)[1] > LONG)
    return time.monotonic() - steps(cluster, 1)[1]


def kill_all(cluster):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for agent in cluster.agents:
            agent.signal_node(number)


def near(seconds):
    return pytest.approx(seconds, abs=ERROR)


def checked_history(cluster, rounds):
    """The job has ended. Check its total and its time of training, and return its history."""
    told = history(cluster)
    account = told["account"]
    assert sum(account.values()) == pytest.approx(told["elapsed"], abs=0.01)
    assert told["elapsed"] == pytest.approx(told["events"][-1]["time"] - told["launched"], abs=0.01)
    steps_took = sum(trained(cluster, round_) for round_ in range(1, rounds + 1))
    assert account["training"] + account["redone"] == near(steps_took)
    return told


def test_a_hang_until_a_collective_times_out_and_the_steps_that_are_done_again(cluster, training):
    training.start("--overhead", 1e-9, script=COUNTER)
    train(cluster, 1, LONG)
    shorten = f"import datetime; dist.group.WORLD.set_timeout(datetime.timedelta(seconds={LONG}))"
    training.order(0, "pause", f"{shorten}; note('shortened')")
    cluster.until_noted("shortened")
    training.order(1, "pause", "time.sleep(999)")
    training.restarts()
    furthest = training.committed(1)
    until(lambda: training.committed(2) > furthest + 20)
    cluster.finish()

    again = [c.time for c in cluster.journal("committed") if c.round == 2 and c.step <= furthest]
    assert max(again) - min(again) > ERROR
    told = checked_history(cluster, rounds=2)
    account, [first, _] = told["account"], told["rounds"]
    assert account["redone"] == near(max(again) - min(again))
    ordered = first["ended"] - first["phases"]["stop"] - time.time() + time.monotonic()
    assert LONG < account["unnoticed"] == near(ordered - steps(cluster, 1)[1])
    assert first["time_lost"] == near(max(again) - steps(cluster, 1)[1])


@pytest.mark.exhaustive
def test_a_stall_that_an_operator_ends(cluster):
    start(cluster)
    cluster.write("stall-1", "")
    stalled = let_time_pass(cluster)
    cluster.resilient("restart")
    train(cluster, 2, LONG)
    cluster.finish()
    assert checked_history(cluster, rounds=2)["account"]["unnoticed"] == near(stalled)


@pytest.mark.exhaustive
def test_a_hang_that_ends_the_job(cluster):
    start(cluster, max_restarts=0, timeouts={"hang": LONG})
    cluster.write("stall-1", "")
    assert cluster.on("a").wait() == 1
    told = checked_history(cluster, rounds=1)
    assert (told["account"]["unnoticed"], told["rounds"][0]["time_lost"]) == (near(LONG),) * 2


@pytest.mark.parametrize(
    "then", ["started again", pytest.param("stopped", marks=pytest.mark.exhaustive)]
)
def test_all_agents_are_killed(cluster, then):
    start(cluster, timeouts={"node_lost": 4})
    kill_all(cluster)
    down = let_time_pass(cluster)
    if then == "stopped":
        cluster.resilient("stop")
    else:
        cluster.start("a").says("all its agents had left")
        down = time.monotonic() - steps(cluster, 1)[1]
        cluster.start("b")
        train(cluster, 2, LONG)
        cluster.finish()
    assert checked_history(cluster, rounds=2)["account"]["down"] == near(down)


def test_a_silent_node_and_the_wait_for_its_seat_read_the_same_everywhere(cluster):
    cluster.has_zombies = True
    start(cluster, timeouts={"node_lost": 6})
    a, b = cluster.agents
    b.signal_node(signal.SIGSTOP)
    until_event(cluster, "waiting", round_=2)
    noticed = time.monotonic()
    until(lambda: time.monotonic() - noticed > LONG / 2)
    c = cluster.start("c")
    train(cluster, 2, LONG)
    cluster.finish(a, c)

    told = checked_history(cluster, rounds=2)
    account, [first, _] = told["account"], told["rounds"]
    assert told["rounds"][1]["time_lost"] is None
    assert first["trained"] == near(trained(cluster, 1))
    assert first["phases"]["notice"] == near(noticed - steps(cluster, 1)[1])
    assert first["phases"]["seat"] == near(cluster.round(2)[0].time - noticed)
    assert first["time_lost"] == near(steps(cluster, 2)[0] - steps(cluster, 1)[1])

    lines = cluster.resilient("history")[1].splitlines()
    shown = [line for line in lines if "%" in line]
    assert len(shown) > 5 and all(line in agent.output for line in shown for agent in (a, c))
    [lost] = [line.split(", lost ")[1].split(" (")[0] for line in lines if ", lost " in line]
    assert f"Lost {lost}." in a.output
    _, url = serve(cluster, *cluster.job_flags)
    samples = scrape(url).items()
    assert {key[2]: value for key, value in samples if "time_seconds" in key[0]} == account
    assert json.loads(get(f"{url}state"))["history"] | {"earlier_runs": []} == told
