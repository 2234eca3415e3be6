"""Two rounds never train at once, and a total outage of an external etcd stops no training.

`World.check_start` checks the first of these whenever a worker starts.
"""

import asyncio
import logging
import os
import random

import pytest

from elastic_agent.policy.model import RestartPolicy
from rendezvous.core import fencing, orders
from tests.simulation import clock, test_takeover
from tests.simulation.external import ExternalWorld
from tests.simulation.test_takeover import seconds_until

NODE_LOST = 4


def simulate(test, nodes, size, seed=0, node_lost=NODE_LOST):
    """Run `test` on a world in which the first `size` of the `nodes` train."""

    async def main():
        policy = RestartPolicy(
            max_restarts="unlimited",
            timeouts={"node_lost": node_lost},
            placement={"reuse_after": 0},
        )
        world = ExternalWorld(random.Random(seed), size, policy)
        for node in nodes:
            world.start(node)
            await asyncio.sleep(0.2)
        await asyncio.sleep(6 + world.random.random() * 2)
        assert world.seated == list(nodes[:size])
        await test(world)
        assert world.broken == []

    random.seed(seed)
    clock.run(main())


def story(nodes, size, **options):
    return lambda test: lambda: simulate(test, nodes, size, **options)


async def trains_on(world, seconds):
    """Whether the same workers still run after that time."""
    workers = world.running
    await asyncio.sleep(seconds)
    return world.running == workers != []


@pytest.mark.parametrize("node_lost", [1, 4, 20])
@pytest.mark.parametrize("reaches_spares", [True, False])
@pytest.mark.parametrize(("gang", "spares"), [("a", "s"), ("ab", "st")])
def test_a_cut_off_gang_is_gone_before_the_spares_start(gang, spares, reaches_spares, node_lost):
    async def test(world):
        world.cut_from_etcd(gang)
        if not reaches_spares:
            world.split(gang, spares)
        await seconds_until(lambda: world.seated == list(spares), node_lost + 10)
        world.cut_from_etcd("")
        world.split()
        assert await trains_on(world, 5)
        assert {process.member.job.round for process in world.living} == {2}

    simulate(test, gang + spares, len(gang), node_lost=node_lost)


@pytest.mark.parametrize("node_lost", [2, 20])
@pytest.mark.parametrize(("nodes", "size"), [("as", 1), ("abs", 2), ("abst", 2), ("astuvwx", 1)])
def test_a_total_outage_stops_no_training_and_nor_does_its_end(nodes, size, node_lost):
    async def test(world):
        world.etcd.set_down(True)
        assert await trains_on(world, 2 * node_lost + 2)
        world.etcd.set_down(False)
        assert await trains_on(world, 2 * node_lost + 2)
        assert not any(process.member.record.vouches for process in world.living)

    simulate(test, nodes, size, node_lost=node_lost)


@pytest.mark.parametrize("informed", ["a", "b", "s", "ab", "as"])
def test_an_outage_stops_no_training_if_only_some_agents_have_learned_of_the_spare(informed):
    async def test(world):
        before = world.on("a").member.membership
        world.start("s")
        await asyncio.sleep(2)
        world.etcd.set_down(True)
        for node in set("abs") - set(informed):
            world.on(node).member.membership = before
        assert await trains_on(world, 3 * NODE_LOST)

    simulate(test, "ab", 2)


@story("ast", 1)
async def test_spares_that_exit_in_an_outage_stop_no_training(world):
    world.on("s").kill(silently=False)
    world.etcd.set_down(True)
    assert await trains_on(world, 2 * NODE_LOST)
    world.on("t").kill(silently=False)
    assert await trains_on(world, 3 * NODE_LOST)


@story("abst", 2)
async def test_silent_spares_stop_training_in_an_outage_only_if_they_could_fill_the_seats(world):
    world.etcd.set_down(True)
    world.on("s").kill(silently=True)
    assert await trains_on(world, 3 * NODE_LOST)
    world.on("t").kill(silently=True)
    await seconds_until(lambda: not world.running, 2 * NODE_LOST)
    world.etcd.set_down(False)
    await seconds_until(lambda: world.seated == ["a", "b"])


@story("abs", 2)
async def test_a_cut_off_gang_trains_until_newcomers_make_up_a_second_one(world):
    world.cut_from_etcd("ab")
    assert await trains_on(world, 4 * NODE_LOST)
    for worker in world.running:
        worker.takes_to_die = 3
    world.start("t")
    await seconds_until(lambda: world.seated == ["s", "t"], 5)


@story("a", 1)
async def test_a_newcomer_that_resumes_the_run_first_stops_the_gang_that_had_no_spare(world):
    world.cut_from_etcd("a")
    assert await trains_on(world, 3 * NODE_LOST)
    world.start("s")
    await seconds_until(lambda: world.seated == ["s"])


@pytest.mark.parametrize("reaches_spare", [True, False])
def test_one_cut_off_seat_is_stopped_before_its_replacement_starts(reaches_spare):
    async def test(world):
        world.cut_from_etcd("a")
        if not reaches_spare:
            world.split("a", "bs")
        await seconds_until(lambda: world.seated == ["s", "b"])

    simulate(test, "abs", 2)


@story("as", 1)
async def test_an_outage_may_end_for_the_spare_alone(world):
    world.cut_from_etcd("as")
    assert await trains_on(world, 3 * NODE_LOST)
    world.cut_from_etcd("a")
    world.split("a", "s")
    await seconds_until(lambda: world.seated == ["s"])


@story("abst", 2)
async def test_a_spare_that_changes_sides_starts_no_round_while_the_gang_counts_on_it(world):
    world.cut_from_etcd("abt")
    world.split("abt", "s")
    assert await trains_on(world, 4 * NODE_LOST)
    world.cut_from_etcd("ab")
    world.split("ab", "st")
    await seconds_until(lambda: sorted(world.seated) == ["s", "t"], 3 * NODE_LOST)


@story("abs", 2)
async def test_a_job_is_not_called_stopped_while_a_reachable_gang_trains(world):
    world.cut_from_etcd("ab")
    assert await trains_on(world, 4 * NODE_LOST)
    await world.order(lambda gang: orders.stop(gang, ""))
    await world.changed.until(lambda: world.job.verdict)
    assert not world.running


@story("abs", 2, node_lost=20)
async def test_a_restart_waits_for_no_call_to_a_dead_node(world):
    world.on("b").kill(silently=True)
    await world.changed.until(lambda: world.job.phase == "restarting")
    survivor = world.on("a").member
    await survivor.changed.until(lambda: survivor.record.ready_for == 2)
    assert await seconds_until(lambda: world.job.stage == (2, 1)) < fencing.FIRST_ANSWER_WAIT / 2


@story("abst", 2)
async def test_agents_that_have_etcd_call_nobody(world):
    world.on("a").worker.end(exit_code=1)
    await asyncio.sleep(3)
    world.on("b").kill(silently=False)
    await asyncio.sleep(3)
    assert world.job.round == 3
    assert [process.peers.calls_made for process in world.processes] == [0] * 4


@test_takeover.story("abc")
async def test_an_agent_that_reaches_the_host_but_not_its_embedded_etcd_is_stopped_first(world):
    cut_off = world.on("b")
    cut_off.reaches_etcd = False
    await seconds_until(lambda: world.on("c").worker)
    assert not cut_off.worker.is_alive


def test_two_rounds_never_overlap_in_any_series_of_splits(caplog):
    """SIMULATED_SPLITS=5000 runs more, and SEED=n one with its log."""
    count = int(os.environ.get("SIMULATED_SPLITS", 15))
    seeds = [int(os.environ["SEED"])] if "SEED" in os.environ else range(count)
    caplog.set_level(logging.INFO if "SEED" in os.environ else logging.CRITICAL)
    for seed in seeds:
        chance = random.Random(seed)
        nodes = "abcdef"[: chance.randint(2, 6)]

        async def test(world, chance=chance, nodes=nodes):
            for _ in range(chance.randint(1, 3)):
                if chance.random() < 0.2 and world.running:
                    chance.choice(world.running).end(exit_code=1)
                    await asyncio.sleep(chance.expovariate(3))
                cut_off = chance.sample(nodes, chance.randint(1, len(nodes)))
                world.cut_from_etcd(cut_off)
                isolated = set(chance.sample(cut_off, chance.choice([0, 1, len(cut_off)])))
                # Nothing can stop an unreachable gang that does not know of the other agents.
                if any(process.member.membership.agents < len(nodes) for process in world.living):
                    isolated = set()
                world.split(isolated, set(nodes) - isolated)
                await asyncio.sleep(chance.uniform(0, 4 * NODE_LOST))
            world.cut_from_etcd("")
            world.split()
            await asyncio.sleep(2 * NODE_LOST)
            assert len(world.running) == world.size

        try:
            simulate(test, nodes, chance.randint(1, len(nodes)), seed)
        except AssertionError as error:
            raise AssertionError(f"SEED={seed}") from error
