"""The account of the time, and the records of the nodes, against what has really happened."""

import asyncio
import re
import time

import pytest

from elastic_agent.cli.dashboard.nodes import nodes_json
from elastic_agent.client import views
from elastic_agent.client.reading import read_view
from rendezvous.core import orders
from rendezvous.core.writes import KEPT_EVENTS
from rendezvous.records.nodes import Exclusion
from tests.simulation import test_takeover
from tests.simulation.story import story


async def account_is(world, *, within=1.5, etcd=None, **expected):
    """The classes that are not named have next to no time."""
    told = await world.history(etcd)
    assert told["account"] == pytest.approx(
        dict.fromkeys(told["account"], 0) | expected, abs=within
    )
    return told


async def finish(world):
    for worker in world.running:
        worker.end(exit_code=0)
    await asyncio.sleep(5)


def kill_all(world):
    for process in world.living:
        process.kill(silently=True)


async def take_steps(world, first, last):
    """One step a second."""
    for step in range(first + 1, last + 1):
        await asyncio.sleep(1)
        for worker in world.running:
            worker.reached = step


async def absent(world, etcd=None):
    """By node: its state, how long ago it was last seen, and why it went."""
    nodes = nodes_json(await read_view(etcd or world.etcd, world.keys), time.time())["absent"]
    return {n["node"]: (n["state"], age(n["last_seen"]), n["why"]) for n in nodes}


async def departures(world):
    rows = nodes_json(await read_view(world.etcd, world.keys), time.time())["departures"]
    return [(row["node"], age(row["last_seen"]), row["why"]) for row in rows]


async def status(world):
    return views.status(await read_view(world.etcd, world.keys))


async def order(world, kind, node):
    exclusion = Exclusion(node=node, reason="", order=kind)
    await world.order(lambda gang: orders.take_out(gang, exclusion))


def age(moment):
    return moment and time.time() - moment


SILENT = "its agent stopped responding, and its lease expired"


def ago(seconds, within=2):
    return pytest.approx(seconds, abs=within)


@story("ab")
async def test_a_stall_is_lost_while_it_lasts_and_after_an_operator_has_ended_it(world):
    await asyncio.sleep(100)
    world.running[1].is_stuck = True
    await asyncio.sleep(60)
    await account_is(world, training=101, unnoticed=60)
    await asyncio.sleep(300)
    await world.order(lambda gang: orders.restart(gang, 1, ""))
    await asyncio.sleep(50)
    told = await account_is(world, training=150, unnoticed=360)
    assert [told["rounds"][0]["time_lost"], told["events"][-1]["time_lost"]] == [ago(360)] * 2


@story("ab")
async def test_a_stall_that_passes_is_lost_and_a_shorter_pause_is_not(world):
    for seconds in (200, 400):
        await asyncio.sleep(50)
        world.running[1].is_stuck = True
        await asyncio.sleep(seconds)
        world.running[1].is_stuck = False
    await asyncio.sleep(50)
    await finish(world)
    await account_is(world, training=351, unnoticed=400, within=2)


@story("ab", max_restarts=0, timeouts={"hang": 600})
async def test_a_hang_that_ends_the_job_is_lost(world):
    await asyncio.sleep(100)
    world.running[1].is_stuck = True
    await asyncio.sleep(1000)
    told = await account_is(world, training=101, unnoticed=600)
    assert (told["phase"], told["rounds"][0]["time_lost"]) == ("failed", ago(600))


@story("ab")
async def test_a_silent_node_and_the_wait_for_another_are_counted_once(world):
    await asyncio.sleep(100)
    world.processes[1].kill(silently=True)
    await asyncio.sleep(200)
    told = await account_is(world, training=100, unnoticed=21, waiting=179)
    [first] = told["rounds"]
    assert first["phases"]["seat"] == ago(179)
    since_start = first["seconds"] + first["phases"]["seat"] - told["account"]["starting"]
    assert first["trained"] + first["time_lost"] == ago(since_start, within=0.01)
    world.start("c")
    await asyncio.sleep(30)
    await account_is(world, training=130, unnoticed=21, waiting=179)


@story("ab")
async def test_the_time_with_no_agent_is_counted_before_and_after_they_are_back(world):
    await asyncio.sleep(40)
    kill_all(world)
    await asyncio.sleep(99)
    await account_is(world, training=41, down=99, within=2)
    world.start("a"), world.start("b")
    await asyncio.sleep(35)
    # Newcomers wait 5 s for the old agents, in case it was only etcd that was away.
    told = await account_is(world, training=71, down=99, unnoticed=5, within=2)
    [back] = [event for event in told["events"] if event["type"] == "agents_back"]
    assert re.fullmatch(r"the job resumes after 1 min (39|40) s with no agent\.", back["message"])


@story("a")
async def test_a_job_that_is_stopped_with_no_agent_has_waited_only_while_it_had_one(world):
    await asyncio.sleep(1000)
    kill_all(world)
    await asyncio.sleep(500)
    await world.order(lambda gang: orders.stop(gang, ""))
    await asyncio.sleep(500)
    await account_is(world, waiting=1000, down=500, within=15)
    assert await absent(world) == {
        "a": ("gone", ago(1000, 15), "it fell silent together with all other agents of the job")
    }


@story("ab")
async def test_an_outage_of_etcd_costs_nothing_even_if_a_newcomer_is_the_first_to_register(world):
    old = world.living
    for process in old:
        process.link.set_cut(True)
    await asyncio.sleep(100)
    world.start("c")
    await asyncio.sleep(1)
    assert world.job.resumed_at
    for process in old:
        process.link.set_cut(False)
    await asyncio.sleep(100)
    await account_is(world, training=202)
    assert await departures(world) == []


@story("ab")
async def test_steps_are_done_again_up_to_the_furthest_that_any_round_has_reached(world):
    for first, last in ((0, 100), (50, 70), (50, 130), (130, 150)):
        await take_steps(world, first, last)
        await asyncio.sleep(0.6)
        if last < 150:
            world.running[0].end(signal=9)
            await world.changed.until(lambda: world.job.phase != "running")
            await world.changed.until(lambda: world.job.phase == "running")
    await finish(world)
    told = await account_is(world, training=153, redone=70, within=3)
    assert [r["phases"].get("redone") for r in told["rounds"]] == [ago(20), ago(50), None, None]


@story("ab", max_restarts="unlimited", backoff=0)
async def test_the_totals_outlast_the_events(world):
    await asyncio.sleep(10)
    world.running[1].is_stuck = True
    await asyncio.sleep(100)
    for _ in range(KEPT_EVENTS // 2 + 5):
        await world.order(lambda gang: orders.restart(gang, gang.job.round, ""))
        await asyncio.sleep(4)
    told = await world.history()
    assert told["rounds"][0]["round"] > 2
    assert told["account"]["unnoticed"] == ago(100)


@test_takeover.story("abc")
async def test_the_account_goes_on_in_the_etcd_that_has_taken_over(world):
    await asyncio.sleep(100)
    world.on("a").kill(silently=True)
    await asyncio.sleep(50)
    etcd = world.listeners[world.on("b").locator.takeover.etcd]
    await account_is(world, etcd=etcd, training=152, unnoticed=5, within=2)
    why = "it was lost together with the job's etcd"
    assert await absent(world, etcd) == {"a": ("gone", ago(50), why)}


@story("abcdefg", size=3)
async def test_each_node_that_goes_is_recorded_with_the_time_and_the_reason(world):
    a, b, c, d, e, _, _ = world.processes
    d.agent.stop(15)
    await asyncio.sleep(100)
    e.kill(silently=True)
    await asyncio.sleep(100)
    for process in (b, c):
        process.kill(silently=False)
    await asyncio.sleep(100)
    assert await absent(world) == {
        "b": ("gone", ago(100), "its agent died"),
        "c": ("gone", ago(100), "its agent died"),
        "d": ("gone", ago(300), "its agent was told to stop by SIGTERM"),
        "e": ("gone", ago(200), "its agent stopped responding, and its lease expired"),
    }
    world.start("d")
    await asyncio.sleep(10)
    assert "d" not in await absent(world)
    await finish(world)
    assert (await absent(world))["d"] == ("left", ago(5), "it stayed until the job ended")
    assert a.result.outcome.succeeded


@story("abcd", size=3, max_restarts=0)
async def test_nodes_whose_loss_ends_the_job_have_not_stayed_until_its_end(world):
    for process in world.processes[1:3]:
        process.kill(silently=False)
    await asyncio.sleep(10)
    states = {node: state for node, (state, *_) in (await absent(world)).items()}
    assert states == {"a": "left", "b": "gone", "c": "gone", "d": "left"}


@story("abc")
async def test_the_nodes_of_an_abandoned_job_keep_their_times_when_others_resume_it(world):
    await asyncio.sleep(20)
    kill_all(world)
    await asyncio.sleep(100)
    why = "it fell silent together with all other agents of the job"
    assert await absent(world) == dict.fromkeys("abc", ("gone", ago(100), why))
    world.start("a"), world.start("x")
    await asyncio.sleep(100)
    assert await absent(world) == dict.fromkeys("bc", ("gone", ago(200), why))


@story("aab", size=1)
async def test_a_node_has_gone_only_with_its_last_agent(world):
    first, second, _ = world.processes
    second.agent.stop(15)
    await asyncio.sleep(30)
    assert await absent(world) == {}
    first.agent.stop(2)
    await asyncio.sleep(30)
    assert await absent(world) == {"a": ("gone", ago(30), "its agent was told to stop by SIGINT")}


@pytest.mark.parametrize("away_for", [0.4, 100])
def test_a_death_is_remembered_after_the_node_is_back_and_has_gone_again(away_for):
    @story("abc")
    async def run(world):
        world.processes[2].kill(silently=False)
        await asyncio.sleep(away_for)
        world.start("c")
        await asyncio.sleep(100)
        assert await absent(world) == {}
        await order(world, "mark-dead", "c")
        await asyncio.sleep(50)
        marked = "it was excluded: an operator marked it dead"
        assert await departures(world) == [
            ("c", ago(50), marked),
            ("c", ago(150 + away_for), "its agent died"),
        ]
        assert await absent(world) == {"c": ("gone", ago(50), marked)}

    run()


@pytest.mark.parametrize("kind", ["mark-dead", "drain"])
def test_an_order_for_a_node_that_is_already_dead_does_not_rewrite_its_death(kind):
    @story("abc")
    async def run(world):
        world.processes[1].kill(silently=True)
        await asyncio.sleep(10)
        await order(world, kind, "b")
        await asyncio.sleep(90)
        assert await absent(world) == {"b": ("gone", ago(100), SILENT)}

        kill_all(world)
        await asyncio.sleep(100)
        before = (await absent(world))["c"]
        await order(world, kind, "c")
        assert (await absent(world))["c"] == before

    run()


@story("abcd", max_restarts=0)
async def test_a_spare_that_dies_with_the_arbiter_has_not_stayed_until_the_end(world):
    a, _, c, _ = world.processes
    assert a.member.is_arbiter
    a.kill(silently=False), c.kill(silently=False)
    await asyncio.sleep(60)
    states = {node: state for node, (state, *_) in (await absent(world)).items()}
    assert states == {"a": "gone", "b": "left", "c": "gone", "d": "left"}


@pytest.mark.parametrize("silently", [True, False])
def test_a_death_in_an_outage_of_etcd_is_not_dated_to_its_end(silently):
    @story("abc")
    async def run(world):
        await asyncio.sleep(20)
        world.etcd.set_down(True)
        await asyncio.sleep(1)
        world.processes[2].kill(silently=silently)
        await asyncio.sleep(14)  # No lease ends in this time.
        await world.etcd.go_back_to(world.etcd.snapshot())  # Like etcd, this renews all leases.
        world.etcd.set_down(False)
        await asyncio.sleep(86)
        assert [row[:2] for row in await departures(world)] == [("c", ago(101))]

    run()


@story("abc")
async def test_dead_agents_do_not_seem_alive_when_a_replacement_comes_before_their_leases_end(
    world,
):
    await asyncio.sleep(10)
    kill_all(world)
    await asyncio.sleep(6)
    world.start("x")
    for pause in [0.002] * 200 + [0.2] * 100:
        shown = await status(world)
        assert {seat["state"] for seat in shown["seats"]} == {"gone"}
        assert "c" not in [spare["node"] for spare in shown["spares"]]
        await asyncio.sleep(pause)


@story("abcd", size=4, stragglers={"window": 60})
async def test_a_straggler_leaves_the_headline_once_it_has_caught_up(world):
    world.flaws.slowness = {"c": 3}
    await asyncio.sleep(130)
    assert "on c is a straggler" in (await status(world))["reason"]
    world.flaws.slowness = {"c": 1.0}
    await asyncio.sleep(130)
    assert (await status(world))["reason"] == "the straggler on c has caught up."
