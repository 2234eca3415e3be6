"""Agents that cannot take a lost etcd over have the scheduler bring its host back."""

import asyncio

import pytest

from rendezvous.util.aio import now
from tests.simulation.test_takeover import NODE_LOST, finish, simulate


def removals(world):
    """Return a list that gets the time of each request to remove stuck agents."""
    times = []

    async def remove_stuck_agents():
        times.append(now())

    world.platform.remove_stuck_agents = remove_stuck_agents
    return times


@pytest.fixture(autouse=True)
def _scheduler_that_tracks_agents(monkeypatch):
    monkeypatch.setattr("tests.simulation.world.SimulatedPlatform.tracks_agents", True)


def kill(world, nodes):
    for node in nodes:
        world.on(node).kill(silently=True)


def successors(world):
    return [peer.address for peer in world.on("a").member.membership.successors]


def test_one_successor_acts_for_all_agents_that_have_no_quorum(caplog):
    async def test(world):
        times = removals(world)
        kill(world, "abc")
        await asyncio.sleep(2 * NODE_LOST + 60)
        assert len(times) == pytest.approx(60 / (NODE_LOST / 2), abs=1)
        assert caplog.text.count("3 agents can be reached, and 3 cannot") == 1

    simulate(test, "abcdef", 4)


def test_without_a_successor_the_agents_take_turns(caplog):
    nodes = ["a", *(f"n{number}" for number in range(23))]

    async def test(world):
        times = removals(world)
        kill(world, ["a", *successors(world)])
        await asyncio.sleep(2 * NODE_LOST + 60)
        assert 30 < len(times) < 2 * 60
        assert caplog.text.count("that could take it over cannot be reached") == 18

    simulate(test, nodes, len(nodes))


def test_successors_whose_etcd_does_not_start_leave_the_job_stranded():
    async def test(world):
        times = removals(world)
        world.on("b").etcd_fails = world.on("c").etcd_fails = True
        kill(world, "a")
        await asyncio.sleep(5 * NODE_LOST)
        assert times

    simulate(test, "abc", 2)


@pytest.mark.parametrize("knows", ["the others", "nobody"])
def test_a_spare_that_arrived_too_late_to_be_counted_acts_too(knows):
    async def test(world):
        times, spare = removals(world), world.on("c").member
        earlier = spare.membership.replace(agents=2, successors=spare.membership.successors[:1])
        kill(world, "ab")
        spare.membership = earlier if knows == "the others" else None
        await asyncio.sleep(5 * NODE_LOST)
        assert times
        world.start("a")
        await finish(world)

    simulate(test, "abc", 2)


@pytest.mark.parametrize("reaches_host", [True, False])
def test_an_agent_leaves_it_to_the_others_if_the_successors_still_have_etcd(reaches_host):
    async def test(world):
        times = removals(world)
        [node] = set("bcdefg") - set(successors(world))
        world.on(node).reaches_etcd = False
        world.cut([] if reaches_host else [("a", node)])
        await asyncio.sleep(60)
        assert times == []

    simulate(test, "abcdefg", 4)
