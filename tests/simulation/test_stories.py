"""What takes too long, or cannot be brought about, with real processes."""

import asyncio
import itertools
import time

import pytest

from rendezvous.core import orders
from rendezvous.core.gang import MAX_LISTED_MOVES, MAX_MOVES, exclude
from rendezvous.records.nodes import Exclusion
from rendezvous.util.aio import now
from tests.simulation.story import story
from tests.support import outputs


@story("abc")
async def test_a_worker_that_outlives_sigkill_excludes_its_node(world):
    a, b, _ = world.processes
    b.worker.is_unkillable = True
    a.worker.end(exit_code=1)
    await asyncio.sleep(5)
    assert isinstance(b.result.outcome, Exclusion)
    assert "alive after SIGKILL" in b.result.outcome.reason
    assert sorted(world.seated) == ["a", "c"]


@story("ab")
async def test_a_survivor_that_outlives_sigkill_before_the_next_round_excludes_its_node(world):
    a, b = world.processes
    b.has_unkillable_survivor = True
    a.worker.end(exit_code=1)
    await asyncio.sleep(5)
    assert "alive after SIGKILL" in b.result.outcome.reason
    assert b.worker.round == 1
    world.start("c")
    await asyncio.sleep(5)
    assert world.seated == ["a", "c"]


@story("abc")
async def test_a_survivor_that_outlives_sigkill_when_its_seat_has_moved_excludes_its_node(world):
    b = world.processes[1]
    b.has_unkillable_survivor = True
    b.worker.end(signal=9)
    await asyncio.sleep(5)
    assert "alive after SIGKILL" in b.result.outcome.reason
    assert (world.job.restarts, world.seated) == (1, ["a", "c"])


@story("ab", idles=True, health_check=["check"])
async def test_a_revived_node_is_checked_again_and_gets_a_seat_only_if_it_passes(world):
    async def revive():
        world.health_checks.clear()
        await world.order(lambda gang: orders.revive(gang, "b"))
        await asyncio.sleep(5)
        assert world.health_checks[0] == "b"

    world.sicknesses["b"] = "its GPU is gone"
    world.processes[1].worker.end(signal=9)
    await asyncio.sleep(5)

    world.sicknesses["b"] = "its other GPU is gone"
    await revive()
    assert world.processes[1].member.exclusion.reason == "its other GPU is gone"
    assert world.job.stage == (2, 0)

    del world.sicknesses["b"]
    await revive()
    assert (world.job.restarts, world.seated) == (1, ["a", "b"])


@story("ab", idles=True, health_check=["check"])
async def test_an_agent_that_came_to_an_excluded_node_checks_it_when_it_is_revived(world):
    await world.order(lambda gang: exclude(gang, [Exclusion(node="c", reason="", order="drain")]))
    world.sicknesses["c"] = "its GPU is gone"
    c = world.start("c")
    await asyncio.sleep(5)
    await world.order(lambda gang: orders.revive(gang, "c"))
    await asyncio.sleep(40)
    assert c.member.exclusion.reason == "its GPU is gone"


@story("ab")
async def test_work_that_is_optional_can_fail_and_the_job_goes_on(world):
    async def fail(*_):
        raise ZeroDivisionError

    async def end_early(member):
        pass

    for process in world.processes:
        process.agent.stop(15)
    world.optional_tasks = {"one task": fail, "another": end_early}
    world.notify = world.avoid = fail
    world.has_provider = True
    newcomers = [world.start(node) for node in "cd"]
    for process in newcomers:
        process.read = process.inspect = fail
    await asyncio.sleep(10)
    newcomers[0].worker.end(exit_code=1, stderr=outputs.traceback(outputs.PEER_GONE))
    await asyncio.sleep(10)
    for worker in world.running:
        worker.end(exit_code=0)
    await asyncio.sleep(5)
    assert [process.result.outcome.succeeded for process in newcomers] == [True, True]
    assert world.job.restarts == 2


@story("abc", health_check=["check"])
async def test_a_spare_that_falls_sick_is_found_before_it_is_needed(world):
    world.sicknesses["c"] = "its GPU is gone"
    await asyncio.sleep(340)
    assert world.processes[2].result.outcome.reason == "its GPU is gone"
    assert world.job.restarts == 0


@story("ab")
async def test_by_default_a_long_quiet_is_announced_after_5_minutes_and_ends_nothing(world):
    world.processes[0].worker.is_stuck = True
    await asyncio.sleep(295)
    assert [event.type for event in world.events] == ["started"]
    await asyncio.sleep(1800)
    assert [event.type for event in world.events] == ["started", "stalled"]


@story("ab", timeouts={"hang": 5})
async def test_a_hang_is_restarted_soon_after_its_timeout(world):
    world.processes[1].worker.is_stuck, began = True, now()
    await world.changed.until(lambda: world.job.restarts)
    assert 5 <= now() - began < 8
    assert (world.job.cause.kind, world.job.cause.rank) == ("hang", 1)


@story("abc", timeouts={"hang": 5}, health_check=["check"])
async def test_after_a_hang_every_seat_runs_its_health_check(world):
    world.processes[1].worker.is_stuck = True
    world.sicknesses["a"] = "its GPU is gone"  # Its rank only waits, and is not the one named.
    await asyncio.sleep(10)
    assert (world.job.cause.kind, world.job.cause.node) == ("hardware", "a")
    assert (world.job.restarts, world.seated) == (1, ["c", "b"])


@story("abc")
async def test_a_fatal_xid_ends_the_round_at_once(world):
    world.processes[1].worker.is_stuck = True
    world.kernel_logs["b"] = ["NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."]
    world.changed.notify()
    await asyncio.sleep(3)
    assert "Xid (PCI:0000:3b:00): 79" in world.processes[1].result.outcome.reason
    assert (world.job.restarts, world.seated) == (1, ["a", "c"])


@story("abc")
async def test_an_xid_that_may_be_of_another_jobs_gpu_ends_only_a_round_that_halts(world):
    a, b, _ = world.processes
    a.visible_gpus = b.visible_gpus = 8
    for process in (a, b):
        assert world.job.restarts == 0
        process.worker.is_stuck = process is b
        world.kernel_logs[process.node] = ["NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off."]
        world.changed.notify()
        await asyncio.sleep(12)
    assert (world.job.cause.kind, world.excluded) == ("hardware", {"b"})


NO_GPU = {"exit_code": 1, "recorded": "RuntimeError: No CUDA GPUs are available"}


@story("abc")
async def test_a_node_without_gpus_is_excluded_only_if_the_others_turn_out_to_have_theirs(world):
    for worker in world.running:
        worker.end(**NO_GPU)
        await asyncio.sleep(8)
    assert (world.job.restarts, len(world.living)) == (1, 3)
    broken = world.running[0].process
    broken.worker.end(**NO_GPU)
    await asyncio.sleep(15)
    assert isinstance(broken.result.outcome, Exclusion)


@story("ab")
async def test_an_agent_that_is_told_to_stop_does_not_sit_out_a_slow_death(world):
    leaving = world.processes[1]
    leaving.worker.takes_to_die = 100
    leaving.agent.stop(15)
    await asyncio.sleep(45)
    assert leaving.result.outcome.signal == 15


@story("abc")
async def test_the_gang_waits_for_a_worker_that_is_slow_to_die(world):
    a, b, _ = world.processes
    b.worker.takes_to_die = 100
    a.worker.end(exit_code=1)
    await asyncio.sleep(110)
    assert (world.job.cause.kind, world.seated) == ("crash", ["c", "b"])


@story("ab", max_restarts=2, backoff=10, reset_after=600)
async def test_restarts_back_off_and_a_long_round_refills_the_budget(world):
    async def seconds_to_restart():
        began, round_ = now(), world.job.round
        world.running[0].end(signal=11)
        await world.changed.until(lambda: world.job.round > round_ and world.job.phase == "running")
        await asyncio.sleep(1)
        return (now() - began) // 10

    assert [await seconds_to_restart(), await seconds_to_restart()] == [0, 1]
    await asyncio.sleep(600)
    assert await seconds_to_restart() == 0
    assert (world.job.restarts, world.job.counters.budget_used) == (3, 1)


@story("abc")
async def test_a_lease_that_etcd_revokes_by_mistake_costs_no_restart(world):
    for process in world.processes:
        await asyncio.sleep(30.1)
        await world.etcd.revoke(process.member.lease.id)
    await asyncio.sleep(30)
    assert world.job.stage == (1, 1)
    world.processes[1].kill(silently=True)
    await asyncio.sleep(24)
    assert world.seated == ["a", "c"]


def test_wall_clocks_play_no_part(monkeypatch):
    @story("abc")
    async def lose_a_node(world):
        world.processes[1].kill(silently=True)
        await asyncio.sleep(19)
        assert world.job.restarts == 0
        await asyncio.sleep(5)
        assert world.seated == ["a", "c"]

    monkeypatch.setattr(time, "time", itertools.cycle([0.0, 4e9, 1e9]).__next__)
    lose_a_node()


@pytest.mark.parametrize(
    "moves", [2 * MAX_MOVES + 1, pytest.param(MAX_LISTED_MOVES + 1, marks=pytest.mark.long)]
)
def test_more_seats_move_at_once_than_one_transaction_holds(moves):
    size = moves + 10

    @story([f"n{number}" for number in range(size + moves)], size=size, arriving_every=0.01)
    async def lose_most_nodes(world):
        survivors = {worker.rank: worker.process for worker in world.running[:10]}
        for worker in world.running[10:]:
            worker.process.kill(silently=False)
        await world.changed.until(lambda: world.job.stage == (2, 1))
        await asyncio.sleep(2)
        assert (world.job.restarts, len(world.running)) == (1, size)
        assert all(process.worker.rank == rank for rank, process in survivors.items())

    lose_most_nodes()
