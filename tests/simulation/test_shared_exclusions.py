"""Two jobs on one etcd, whose agents share some nodes."""

import asyncio
import random

import pytest

from elastic_agent.policy.model import RestartPolicy
from rendezvous.core import orders
from tests.simulation import clock
from tests.simulation.story import story
from tests.simulation.world import World
from tests.support import outputs

SHARING = {"placement": {"share_exclusions": True}}
NO_GPU = "RuntimeError: CUDA unknown error"


async def second_job(world, nodes, policy=SHARING):
    other = World(
        world.random,
        2,
        RestartPolicy(**policy),
        trouble=world.trouble,
        idles_when_excluded=True,
        neighbour=world,
    )
    other.broken = world.broken
    for node in nodes:
        other.start(node)
        await asyncio.sleep(0.2)
    await other.changed.until(lambda: len(other.running) == 2)
    await asyncio.sleep(1)
    return other


def shared(world):
    folder = world.keys.shared_exclusions
    return {key.removeprefix(folder) for key in world.etcd.snapshot()[1] if key.startswith(folder)}


def fail(world, node, error):
    [worker] = (worker for worker in world.running if worker.process.node == node)
    worker.end(exit_code=1, recorded=error)


@story("abc", **SHARING)
async def test_a_hardware_fault_in_one_job_drains_the_node_in_the_other_for_free(world):
    other = await second_job(world, "bxy")
    fail(world, "b", outputs.ECC)
    await asyncio.sleep(10)
    assert (shared(world), other.excluded, other.seated) == ({"b"}, {"b"}, ["y", "x"])
    assert (other.job.cause.stop_reason, other.job.counters.budget_used) == ("drain", 0)


@story("abc", **SHARING)
async def test_a_job_that_does_not_share_keeps_the_node(world):
    other = await second_job(world, "bxy", policy={})
    fail(world, "b", outputs.ECC)
    await asyncio.sleep(10)
    assert (shared(world), other.excluded, other.job.restarts) == ({"b"}, set(), 0)


@pytest.mark.parametrize(
    ("output", "everywhere"),
    [("ls: cannot access '/mnt/data'", set()), ("GPU 3: uncorrectable ECC error", {"b"})],
)
def test_a_failed_health_check_is_shared_only_if_it_shows_broken_hardware(output, everywhere):
    @story("abc", health_check="check", **SHARING)
    async def check(world):
        other = await second_job(world, "bxy")
        world.sicknesses["b"] = f"its health check exited with code 1: {output}"
        fail(world, "b", "OSError: no such file")
        await asyncio.sleep(60)
        assert (world.excluded, shared(world), other.excluded) == ({"b"}, everywhere, everywhere)
        assert other.job.restarts == len(everywhere)

    check()


@story("abcd", idles=True, **SHARING)
async def test_a_node_that_proves_innocent_is_revived_in_the_job_that_adopted_its_exclusion(world):
    other = await second_job(world, "bxy")
    fail(world, "b", NO_GPU)
    await asyncio.sleep(30)
    assert other.excluded == {"b"}
    fail(world, "c", NO_GPU)  # The error has followed the seat.
    await asyncio.sleep(30)
    assert (world.excluded, shared(world), other.excluded) == (set(), set(), set())
    assert [e.type for e in other.events if e.node == "b"] == ["excluded", "revived"]


@story("abc", **SHARING)
async def test_an_adopted_exclusion_is_kept_when_etcd_loses_the_shared_list(world):
    other = await second_job(world, "bxy")
    fail(world, "b", outputs.ECC)
    await asyncio.sleep(10)
    other.has_lost_data = True
    await world.lose_data(None)
    await asyncio.sleep(60)
    assert (shared(world), world.excluded, other.excluded) == (set(), {"b"}, {"b"})
    assert not (await other.view()).gang.excluded["b"].is_shared, "a later run must keep it too"


@pytest.mark.parametrize("seed", range(4))
def test_the_jobs_come_to_agree_on_the_broken_nodes_though_writes_are_lost_and_repeated(seed):
    async def main():
        chance = random.Random(seed)
        policy = SHARING | {"max_restarts": "unlimited"}
        world = World(chance, 2, RestartPolicy(**policy), trouble=0.03, idles_when_excluded=True)
        for node in "abcdefgh":
            world.start(node)
        other, broken = await second_job(world, "abcdefgh", policy), {}
        for _ in range(5):
            await asyncio.sleep(30)
            if broken and chance.random() < 0.4:
                node, finder = broken.popitem()
                await finder.order(lambda gang, node=node: orders.revive(gang, node))
            else:
                finder = chance.choice([world, other])
                fail(finder, node := chance.choice(finder.seated), outputs.ECC)
                broken[node] = finder
            await asyncio.sleep(30)
            assert shared(world) == world.excluded == other.excluded == broken.keys()
            assert len(world.running) == len(other.running) == 2
        assert world.broken == []

    clock.run(main())
