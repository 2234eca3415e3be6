"""What follows an early restart: the budget, the blame, and a guess that turns out wrong."""

import asyncio

import pytest

from elastic_agent.client.views import status
from elastic_agent.policy.rules import FREE_EARLY_RESTARTS
from rendezvous.util.aio import now
from tests.simulation.story import story
from tests.simulation.test_state import on, simulate


def pause(worker, meanwhile="sleeps", place="train"):
    worker.is_stuck, worker.meanwhile, worker.place = True, meanwhile, place


def rank(world, number):
    return next(worker for worker in world.running if worker.rank == number)


def types(world):
    return [event.type for event in world.events]


async def hang_limit(world):
    return status(await world.view())["hang_limit"]


@story("abc", max_restarts=0)
async def test_a_stopped_worker_moves_to_a_spare_at_no_charge_and_the_time_is_accounted(world):
    await asyncio.sleep(10)
    pause(rank(world, 1), "is stopped")
    began = now()
    await world.changed.until(lambda: world.job.restarts)
    assert 30 < now() - began < 40
    await asyncio.sleep(10)
    assert (world.seated, world.job.counters.budget_used) == (["a", "c"], 0)
    assert 30 < (await world.history())["rounds"][0]["time_lost"] < 40


def test_early_restarts_that_go_on_and_on_are_charged_in_the_end():
    async def test(world, _):
        for _ in range(FREE_EARLY_RESTARTS + 2):
            pause(rank(world, 1), "is stopped")
            await asyncio.sleep(45)
        assert (world.job.phase, world.job.restarts) == ("failed", FREE_EARLY_RESTARTS + 1)
        assert "the budget of 1 restart is spent" in world.job.reason

    simulate(test, max_restarts=1)


@story("ab")
async def test_without_snapshots_an_idle_pause_is_announced_once_and_ends_nothing(world):
    await asyncio.sleep(10)
    pause(worker := rank(world, 1))
    await asyncio.sleep(35)
    assert types(world)[-1] == "stalled"
    worker.meanwhile = "works"
    await asyncio.sleep(20)
    worker.meanwhile = "sleeps"
    await asyncio.sleep(100)
    worker.is_stuck = False
    await asyncio.sleep(5)
    assert (types(world), world.job.restarts) == (["started", "stalled", "resumed"], 0)
    assert world.job.rhythm.longest_idle == pytest.approx(100, abs=4)


@pytest.mark.parametrize(("setting", "seconds"), [("never", None), ("10m", 600)])
def test_a_duration_and_never_keep_their_meaning(setting, seconds):
    async def test(world, _):
        pause(rank(world, 1), "is stopped")
        await asyncio.sleep(250)
        assert (types(world), (await hang_limit(world))["seconds"]) == (["started"], seconds)

    simulate(test, timeouts={"hang": setting})


def test_a_pause_that_comes_again_is_waited_for_and_another_is_still_ended():
    async def test(world, _):
        assert (await hang_limit(world))["idle_seconds"] == 30
        pause(rank(world, 1), place="evaluate")
        await asyncio.sleep(45)
        assert (world.seated, world.job.suspects) == (["a", "c"], ("b",))
        assert not world.excluded  # in spite of the rule

        pause(rank(world, 0), place="evaluate")
        await asyncio.sleep(200)
        assert (world.job.restarts, world.job.suspects) == (1, ())
        assert "1 known pause" in (await hang_limit(world))["why"]

        rank(world, 0).end(signal=9)
        await asyncio.sleep(20)
        pause(rank(world, 1), place="next batch")
        await asyncio.sleep(45)
        assert (world.job.restarts, world.job.counters.budget_used) == (3, 1)

    simulate(test, nodes="abc", rules=[{"when": {"cause": "hang"}, "action": "replace_node"}])


def test_a_guess_never_fails_the_job():
    async def test(world, _):
        pause(rank(world, 1), "is stopped")
        await asyncio.sleep(100)
        assert (world.job.phase, types(world)[-1]) == ("running", "stalled")
        assert "a rule of the policy fails the job" in (await hang_limit(world))["why"]

    simulate(test, rules=[{"when": {"cause": "hang"}, "action": "fail_job"}])


def test_an_idle_pause_after_long_work_that_no_snapshot_holds_is_left_alone():
    async def test(world, _):
        pause(worker := rank(world, 1), "works")
        await asyncio.sleep(200)
        worker.meanwhile = "sleeps"
        await asyncio.sleep(60)
        assert (world.job.restarts, types(world)[-1]) == (0, "stalled")

    simulate(test)


def test_a_pause_that_has_ended_during_an_outage_of_etcd_ends_no_round():
    async def test(world, _):
        pause(worker := on(world, "b").worker)
        await asyncio.sleep(25)
        world.etcd.set_down(True)
        await asyncio.sleep(15)
        worker.is_stuck = False
        world.etcd.set_down(False)
        await asyncio.sleep(30)
        assert world.job.restarts == 0

    simulate(test, timeouts={"node_lost": 60})
