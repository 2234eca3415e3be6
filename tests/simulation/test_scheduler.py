"""What the scheduler knows, and what is made of it."""

import asyncio
import random

import pytest

from elastic_agent.policy.model import RestartPolicy
from rendezvous.errors import ProviderError
from rendezvous.util.aio import forever
from tests.simulation import clock
from tests.simulation.world import SimulatedPlatform, World


class Scheduler(SimulatedPlatform):
    tracks_agents = True
    suspended = False
    trouble = None

    def __init__(self, world):
        super().__init__(world)
        self.killed = set()

    async def is_suspended(self):
        await self._answer()
        return self.suspended

    async def out_of_memory(self, seats, timeout):
        await self._answer()
        return {seat.agent: "OOM" for seat in seats if seat.agent in self.killed}

    async def _answer(self):
        await asyncio.sleep(0.05)
        if self.trouble == "fails":
            raise ProviderError("it is down")
        if self.trouble == "hangs":
            await forever()


def simulate(test, seed=0):
    async def main():
        policy = RestartPolicy(timeouts={"node_lost": 4}, placement={"reuse_after": 600})
        world = World(random.Random(seed), 3, policy, has_provider=True)
        world.platform = Scheduler(world)
        for node in "abc":
            world.start(node)
        await asyncio.sleep(6)
        await test(world)
        assert world.broken == []

    random.seed(seed)
    clock.run(main())


async def come_back(world, nodes):
    for node in nodes:
        await asyncio.sleep(world.random.uniform(0, 3))
        world.start(node)
    await asyncio.sleep(20)
    assert sorted(world.seated) == ["a", "b", "c"]


@pytest.mark.parametrize("seed", range(8))
def test_a_suspension_blames_no_node_even_if_an_agent_is_killed_before_it_can_say_so(seed):
    async def test(world):
        world.platform.suspended = True
        first, second, last = world.random.sample(world.living, 3)
        for process in (first, second):
            process.agent.stop(15)
            await asyncio.sleep(world.random.uniform(0, 0.5))
        last.kill(silently=False) if seed % 2 else last.agent.stop(15)
        await asyncio.sleep(world.random.choice([5, 60]))
        world.platform.suspended = False
        await come_back(world, "abc")
        job = world.job
        assert (job.round, job.counters.budget_used, job.suspects, world.requests) == (2, 0, (), [])
        assert str(job.cause) == "the job was suspended"

    simulate(test, seed)


@pytest.mark.parametrize("nodes", ["a", "b", "ac", "abc"])
def test_agents_that_run_out_of_memory_cost_one_counted_crash_and_no_node(nodes):
    async def test(world):
        for process in world.living:
            if process.node in nodes:
                world.platform.killed.add(process.id)
                process.kill(silently=False)
        await come_back(world, nodes)
        job = world.job
        assert (job.round, job.counters.budget_used, world.requests) == (2, 1, [])
        assert (job.cause.kind, job.cause.signal) == ("crash", 9)
        assert job.cause.widespread == (len(nodes) > 1)

    simulate(test)


@pytest.mark.parametrize("trouble", ["fails", "hangs"])
def test_a_scheduler_that_does_not_answer_holds_no_restart_up_for_long(trouble):
    async def test(world):
        world.platform.trouble = trouble
        world.start("d")
        world.start("e")
        world.living[0].kill(silently=False)
        await asyncio.sleep(10)
        assert (world.job.round, world.job.cause.kind) == (2, "node_lost")
        world.running[0].process.agent.stop(15)
        await asyncio.sleep(5)
        assert (world.job.round, world.job.cause.kind, len(world.running)) == (3, "preempted", 3)

    simulate(test)
