"""Where the snapshots are, through drains, stops, failures and requeues.

SIMULATED_ORDERS=20000 runs more orders of faults, and SEED=n one with its log.
"""

import asyncio
import os
import random

import pytest

from elastic_agent.policy.model import RestartPolicy
from rendezvous.core import orders, saving
from rendezvous.records.faults import AllocationEnd
from rendezvous.records.nodes import Exclusion
from rendezvous.util.aio import now, within
from tests.simulation import clock
from tests.simulation.state import SNAPSHOT_EVERY, Training
from tests.simulation.story import broken_promises_by_seed
from tests.simulation.world import World
from tests.support import outputs

ORDERS = int(os.environ.get("SIMULATED_ORDERS", 80))
TIME_LIMIT = AllocationEnd(reason="its time limit is near", requeue=True, grace=20)


def simulate(test, nodes="ab", size=2, training=None, **policy):
    """The test gets a world that has trained for a few seconds."""

    async def main():
        settings = {"timeouts": {"node_lost": 4}, "placement": {"reuse_after": 0}} | policy
        world = World(random.Random(0), size, RestartPolicy(**settings))
        Training(world, **training or {})
        for node in nodes:
            world.start(node)
            await asyncio.sleep(0.2)
        await asyncio.sleep(7)
        await test(world, world.training)
        assert world.broken == []

    random.seed(0)
    clock.run(main())


def on(world, node):
    return next(process for process in world.living if process.node == node)


def crash(worker):
    worker.end(exit_code=1, stderr=outputs.traceback(f"OSError: fault {'x' * worker.round}"))


async def drain(world, node):
    exclusion = Exclusion(node=node, reason="", order="drain")
    await world.order(lambda gang: orders.take_out(gang, exclusion))


async def stop(world):
    await world.order(lambda gang: orders.stop(gang, ""))
    await asyncio.sleep(200)
    assert world.job.phase == "stopped"


async def requeue(world):
    await within(60, world.changed.until(lambda: not world.living))
    for process in world.living:
        process.kill(silently=False)
    await asyncio.sleep(40)
    world.requeues += 1
    for _ in range(world.size):
        world.start(f"new{next(world.numbers)}")


def events(world, kind):
    return [event.message for event in world.events if event.type == kind]


def test_a_job_that_runs_out_of_restarts_saves_first():
    async def test(world, training):
        crash(world.running[0])
        await asyncio.sleep(5)
        reached = training.step
        assert (world.job.phase, training.saved) == ("failed", reached - reached % SNAPSHOT_EVERY)
        assert saving.outcome_text(world.job) == (
            f"The job reached step {reached}, and step {training.saved} is saved."
        )

    simulate(test, max_restarts=0)


@pytest.mark.parametrize("lost", ["a", "b"])
def test_a_job_that_waits_for_a_node_saves_the_lost_seat_from_its_copy(lost):
    async def test(world, training):
        on(world, lost).kill(silently=True)
        await asyncio.sleep(15)
        assert world.job.phase == "waiting"
        assert training.saved > training.step - SNAPSHOT_EVERY
        await stop(world)
        assert len(events(world, "saved")) == 1
        assert not world.job.warnings

    simulate(test)


def test_a_replacement_does_not_wait_for_that_save():
    async def test(world, training):
        training.save_seconds = 100
        on(world, "b").kill(silently=False)
        await asyncio.sleep(5)
        assert world.job.state.request.is_open
        world.start("c")
        await asyncio.sleep(3)
        assert (world.seated, world.job.training.failed_saves) == (["a", "c"], 0)

    simulate(test)


@pytest.mark.parametrize("disk", ["fails", "stalls"])
def test_a_stop_that_cannot_save_says_so(disk):
    async def test(world, training):
        training.disk = disk
        await stop(world)
        [message] = events(world, "save_failed")
        assert f"step {training.step} is not saved" in message
        assert world.job.warnings == [message]
        assert saving.outcome_text(world.job).endswith("and no step is saved.")

    simulate(test)


def test_a_stop_says_so_if_the_snapshot_was_lost_with_its_copy():
    async def test(world, training):
        await asyncio.sleep(30)
        for node in "ab":
            on(world, node).kill(silently=False)
        await asyncio.sleep(10)
        await stop(world)
        assert "part of its snapshot was lost" in world.job.state.missed_save

    simulate(test, nodes="abc", size=3)


def test_a_stop_waits_for_a_slow_save_beyond_every_grace():
    async def test(world, training):
        training.save_seconds = 3000
        await world.order(lambda gang: orders.stop(gang, ""))
        await asyncio.sleep(2990)
        assert world.job.phase == "restarting"
        await asyncio.sleep(20)
        assert (world.job.phase, training.saved) == ("stopped", training.step)
        assert not events(world, "saved")  # The round's own save was not given up.

    simulate(test)


def test_a_schedulers_deadline_ends_the_wait_for_a_slow_save():
    async def test(world, training):
        training.save_seconds = 3000
        for process in world.living:
            process.agent.departure.begin(TIME_LIMIT)
        await asyncio.sleep(TIME_LIMIT.grace + 10)
        assert not world.living

    simulate(test)


@pytest.mark.parametrize("signalled", ["ab", "b"])
def test_a_signal_in_an_outage_of_etcd_saves(signalled):
    async def test(world, training):
        world.etcd.set_down(True)
        for node in signalled:
            on(world, node).agent.stop(15)
        await asyncio.sleep(15)
        assert training.saved == training.step
        assert len(world.living) == 2 - len(signalled)

    simulate(test)


def test_agents_that_are_signalled_in_a_short_pause_save_before_they_leave():
    async def test(world, training):
        for _ in range(2):
            await world.changed.until(lambda: world.job.phase == "running")
            await asyncio.sleep(2)
            crash(world.running[0])
            await world.changed.until(lambda: world.job.phase != "running")
        assert await within(10, world.changed.until(lambda: world.job.pause))
        for process in world.living:
            process.agent.stop(15)
        await asyncio.sleep(10)
        assert not world.living
        assert training.saved > training.step - SNAPSHOT_EVERY

    simulate(test, backoff=4.9, timeouts={"stop_grace": 1})


def test_agents_that_are_all_to_be_recreated_save_first():
    async def test(world, training):
        crash(world.running[0])
        await asyncio.sleep(5)
        assert not world.living
        assert training.saved > training.step - SNAPSHOT_EVERY

    simulate(test, rules=[{"when": {"cause": "crash"}, "action": "recreate_all"}])


@pytest.mark.parametrize("pause", [0, 0.3, 1, 10])
@pytest.mark.parametrize("drained", ["a", "ab"])
def test_drained_agents_stay_until_their_snapshots_are_fetched(drained, pause):
    async def test(world, training):
        training.startup_seconds = 3
        for node in drained:
            await drain(world, node)
            await asyncio.sleep(pause)
        await asyncio.sleep(10)
        assert {process.node for process in world.living} == set(world.seated) <= set("cd")
        assert min(training.restores[1:]) >= 60
        assert world.job.counters.budget_used == 0

    size = len(drained)
    simulate(test, nodes=drained + "cd"[:size], size=size, training={"has_folder": False})


def test_a_drained_agent_with_the_only_snapshot_waits_for_its_replacement():
    async def test(world, training):
        await drain(world, "a")
        await asyncio.sleep(600)
        reached = training.step
        world.start("b")
        await asyncio.sleep(10)
        assert (training.restores, [p.node for p in world.living]) == ([0, reached], ["b"])

    simulate(test, nodes="a", size=1, training={"has_folder": False})


@pytest.mark.parametrize(("size", "has_folder"), [(1, True), (2, False)])
def test_a_drained_agent_does_not_wait_if_the_state_is_safe_without_it(size, has_folder):
    async def test(world, training):
        await drain(world, "a")
        await asyncio.sleep(5)
        assert "a" not in [process.node for process in world.living]

    simulate(test, nodes="ab"[:size], size=size, training={"has_folder": has_folder})


def test_a_drained_agent_that_is_revived_while_it_stays_goes_on():
    async def test(world, training):
        await drain(world, "a")
        await asyncio.sleep(20)
        reached = training.step
        await world.order(lambda gang: orders.revive(gang, "a"))
        await asyncio.sleep(5)
        assert (world.seated, training.restores) == (["a"], [0, reached])

    simulate(test, nodes="a", size=1, training={"has_folder": False})


def test_a_node_with_two_seats_is_lost_without_its_copies():
    async def test(world, training):
        for process in [process for process in world.living if process.node == "b"]:
            process.kill(silently=False)
        reached = training.step
        for _ in range(2):
            world.start("c")
        await asyncio.sleep(10)
        assert training.restores[1] > reached - SNAPSHOT_EVERY

    simulate(test, nodes="aabb", size=4, training={"has_folder": False})


@pytest.mark.parametrize(("disk", "saves"), [("sound", True), ("stalls", False)])
def test_frequent_restarts_do_not_starve_the_saves(disk, saves):
    async def test(world, training):
        training.save_seconds, training.disk = 5, disk
        before, began = training.saved, now()
        for _ in range(20):
            await world.changed.until(lambda: world.job.phase == "running")
            await asyncio.sleep(2)
            crash(world.running[0])
            await world.changed.until(lambda: world.job.phase != "running")
        assert (training.saved > before + 200) == saves
        assert now() - began < 120  # A stalled disk holds up only a few of the restarts.

    simulate(test, max_restarts="unlimited", backoff=0, training={"save_every": 8})


@pytest.mark.parametrize("has_folder", [True, False])
@pytest.mark.parametrize("is_killed", [True, False])
def test_a_requeue_goes_on_from_the_last_step_or_reports_the_loss(has_folder, is_killed):
    async def test(world, training):
        for process in world.living:
            process.kill(silently=False) if is_killed else process.agent.departure.begin(TIME_LIMIT)
        await asyncio.sleep(5)
        reached = training.step
        await requeue(world)
        await asyncio.sleep(30)
        assert world.job.phase == "running"
        if has_folder and not is_killed:
            assert (training.restores, world.job.warnings) == ([0, reached], [])
        else:
            assert (training.restores, world.job.state.first_step) == ([0, 0], 0)
            assert "starts again from step 0" in world.job.state.loss

    simulate(test, training={"has_folder": has_folder})


class Story:
    """Random faults, and then a stop. `World` checks each restore, and `Training` each end."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        policy = RestartPolicy(
            max_restarts=chance.choice([1, "unlimited"]),
            timeouts={"node_lost": 4, "stop_grace": 5, "join": 30},
            placement={"reuse_after": 0},
        )
        self.world = World(
            chance,
            chance.choice([1, 2, 3]),
            policy,
            trouble=chance.choice([0, 0.03]),
            idles_when_excluded=chance.random() < 0.3,
        )
        self.training = Training(
            self.world, has_folder=chance.random() < 0.6, save_every=chance.choice([20, 10**6])
        )
        self.training.startup_seconds = chance.choice([0.1, 2])
        self.may_lose_state = False

    async def run(self):
        world, chance = self.world, self.random
        for number in range(world.size + chance.randrange(3)):
            world.start(f"node{chance.choice([number, number, 0])}")
        await asyncio.sleep(8)
        faults = [self.crash, self.drain, self.drain, self.kill, self.preempt, self.add_node]
        for _ in range(chance.randint(1, 5)):
            if world.living and not world.job.verdict:
                fault = chance.choice([*faults, self.spoil_disk, self.requeue])
                await fault(chance.choice(world.living))
            await asyncio.sleep(chance.expovariate(chance.choice([5, 0.3])))
        await world.order(lambda gang: orders.stop(gang, ""))
        await within(200, world.changed.until(lambda: not world.living))
        world.require(not world.living, "the job never ended")
        if not self.may_lose_state:
            world.require(not world.job.state.missed_save, "a save was missed for no reason")
            world.require(not self.training.was_lost, "the state was lost for no reason")
        return world.broken

    async def crash(self, process):
        if process.worker:
            crash(process.worker)

    async def drain(self, process):
        await drain(self.world, process.node)

    async def kill(self, process):
        self.may_lose_state = True
        process.kill(silently=self.random.random() < 0.4)

    async def preempt(self, process):
        self.may_lose_state |= not self.training.has_folder
        process.agent.stop(15)

    async def add_node(self, process):
        self.world.start(f"new{next(self.world.numbers)}")

    async def spoil_disk(self, process):
        self.may_lose_state = True
        self.training.disk = self.random.choice(["fails", "stalls"])

    async def requeue(self, process):
        for each in self.world.living:
            each.agent.departure.begin(TIME_LIMIT)
        await requeue(self.world)
        await asyncio.sleep(1)


def test_the_newest_snapshot_is_found_and_saved_or_its_loss_reported_in_any_order(caplog):
    assert broken_promises_by_seed(Story, ORDERS, caplog) == {}
