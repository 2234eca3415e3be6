"""Thousands of orders of faults. SIMULATED_ORDERS=50000 runs more, and SEED=n one with its log."""

import asyncio
import logging
import os
import random

import pytest

from elastic_agent.policy.model import RestartPolicy
from rendezvous.core import orders
from rendezvous.records.job import Verdict
from rendezvous.records.nodes import Exclusion
from rendezvous.util.aio import now, within
from tests.simulation import clock
from tests.simulation.world import World
from tests.support import outputs

ORDERS = int(os.environ.get("SIMULATED_ORDERS", 1000))
BATCHES = 8
NODE_LOST = 4


class Story:
    has_ordered_restart = False

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        policy = RestartPolicy(
            max_restarts=chance.choice([2, "unlimited", "unlimited"]),
            timeouts={"node_lost": NODE_LOST, "hang": 3, "stop_grace": 2},
            placement={"reuse_after": chance.choice([0, 3])},
        )
        self.world = World(
            chance,
            size=chance.choice([1, 2, 2, 3]),
            policy=policy,
            trouble=chance.choice([0, 0.03, 0.1]),
            has_provider=chance.random() < 0.3,
            idles_when_excluded=chance.random() < 0.3,
        )
        self.incidents = 0  # each may cost one restart
        self.snapshots = [None]
        self.mendings = []

    async def run(self):
        world, chance = self.world, self.random
        for number in range(world.size + chance.randrange(3)):
            world.start(f"node{chance.choice([number, number, 0])}")
        await within(chance.choice([0.05, 5, 5]), world.changed.until(lambda: world.running))
        for _ in range(chance.randint(1, 5)):
            await asyncio.sleep(chance.expovariate(chance.choice([50, 3, 0.7])))
            self.snapshots.append(world.etcd.snapshot())
            if world.job and not world.has_lost_data:
                await world.history()
            if world.living and not (world.job and world.job.verdict):
                await chance.choice(FAULTS)(self, chance.choice(world.living))
        await asyncio.gather(*self.mendings)
        await self._finish()
        return world.broken

    async def _finish(self):
        """With the faults over, and nodes to be had, the job must come to one verdict."""
        world, deadline = self.world, now() + 120
        while (world.living or not (world.job and world.job.verdict)) and now() < deadline:
            lacks_agents = sum(not p.member.exclusion for p in world.living) < world.size + 1
            if lacks_agents and not (world.job and world.job.verdict):
                world.start(f"new{next(world.numbers)}")
            for worker in world.running:
                if not any(peer.is_stuck for peer in world.peers_of(worker)):
                    worker.end(exit_code=0)
            await asyncio.sleep(0.5)
        world.require(not world.living, "the job never ended")
        world.require(not world.running, "a worker outlived the job")
        world.require(not world.has_lost_data, "the job's record was never put back")
        outcomes = [p.result.outcome for p in world.processes if p.result]
        verdicts = {outcome for outcome in outcomes if isinstance(outcome, Verdict)}
        world.require(len(verdicts) <= 1, f"the verdicts differ: {verdicts}")
        if world.job:
            await world.history()
            world.require(
                world.job.restarts <= self.incidents, "one incident cost several restarts"
            )
            has_budget = world.policy.max_restarts is None
            world.require(world.job.phase != "failed" or not has_budget, "the job gave up")

    def later(self, seconds, action):
        async def wait():
            await asyncio.sleep(seconds)
            action()

        self.mendings.append(asyncio.create_task(wait()))

    async def crash(self, process):
        if worker := process.worker:
            self.incidents += 1
            error = self.random.choice(["KeyError: 'lr'", outputs.ECC])
            for peer in self.world.peers_of(worker):
                text = outputs.traceback(error if peer is worker else outputs.PEER_GONE)
                if peer is worker or self.random.random() < 0.5:
                    end = lambda peer=peer, text=text: peer.end(exit_code=1, stderr=text)  # noqa: E731
                    self.later(self.random.uniform(0, 0.2), end)

    async def hang(self, process):
        if process.worker:
            self.incidents += 1
            process.worker.is_stuck = True

    async def finish_early(self, process):
        if process.worker and not process.worker.is_stuck:
            process.worker.end(exit_code=0)

    async def kill_agent(self, process):
        self.incidents += 1
        process.kill(silently=self.random.random() < 0.4)
        if self.random.random() < 0.5:
            self.later(self.random.uniform(0, 3), lambda: self.world.start(process.node))

    async def kill_arbiter(self, process):
        await self.kill_agent(next((p for p in self.world.living if p.member.is_arbiter), process))

    async def preempt(self, process):
        self.incidents += 1
        process.agent.stop(15)

    async def cut_off(self, process):
        self.incidents += 1
        seconds = self.random.choice([1, 3, 8])
        process.disturbed_at = now() + seconds
        process.link.set_cut(True)
        self.later(seconds, lambda: process.link.set_cut(not process.is_alive))

    async def outage(self, process):
        """It is no incident."""
        self.world.etcd.set_down(True)
        self.later(self.random.choice([1, 4, 9]), lambda: self.world.etcd.set_down(False))

    async def lose_data(self, process):
        """Nor is this, while every agent that knows the latest is there to say so."""
        world = self.world
        knows = [p for p in world.living if getattr(p.member, "job", None) == world.job]
        if world.job and len(knows) == len(world.living) and not self.mendings:
            await world.lose_data(self.random.choice(self.snapshots))
            self.snapshots = [None]
            budget, seen = world.job.counters.budget_used, world.job.stage
            await asyncio.sleep(3)
            for job in (p.member.job for p in world.living):
                world.require(
                    job.stage >= seen and job.counters.budget_used >= budget, "the job forgot"
                )

    async def revive(self, process):
        """It is no incident."""
        await self.world.order(lambda gang: orders.revive(gang, next(iter(gang.excluded), "")))

    async def edit(self, process):
        """It is no incident. The file is put back, in case every agent that has kept it is lost."""
        world, code = self.world, self.world.job and self.world.job.code
        if code and code.current and code.current.origins and not self.has_ordered_restart:
            world.disk.script = "edited"
            self.later(8, lambda: setattr(world.disk, "script", "launched"))

    async def operate(self, process):
        self.incidents += 1
        order = self.random.choice(["mark-dead", "drain", "restart", "restart", "stop"])
        if order == "restart":
            self.has_ordered_restart, self.world.disk.script = True, "launched"
        for other in self.world.living:
            if order == "mark-dead" and other.node == process.node:
                other.disturbed_at = now() + 10
        exclusion = Exclusion(node=process.node, reason="", order=order)
        await self.world.order(
            {
                "restart": lambda gang: orders.restart(gang, gang.job.round, ""),
                "stop": lambda gang: orders.stop(gang, ""),
            }.get(order, lambda gang: orders.take_out(gang, exclusion))
        )


FAULTS = [
    Story.crash,
    Story.crash,
    Story.hang,
    Story.finish_early,
    Story.kill_agent,
    Story.kill_arbiter,
    Story.preempt,
    Story.cut_off,
    Story.outage,
    Story.lose_data,
    Story.edit,
    Story.operate,
    Story.revive,
]


def broken_promises(seed):
    random.seed(seed)  # for tenacity's pauses
    return clock.run(Story(seed).run())


@pytest.mark.parametrize(
    "batch", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, BATCHES))]
)
def test_the_promises_hold_in_any_order_of_faults(batch, caplog):
    seeds = [int(os.environ["SEED"])] if "SEED" in os.environ else range(batch, ORDERS, BATCHES)
    caplog.set_level(logging.INFO if "SEED" in os.environ else logging.CRITICAL)
    broken = {seed: promises[0] for seed in seeds if (promises := broken_promises(seed))}
    assert broken == {}
