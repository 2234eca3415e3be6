"""Which arguments and which code a round runs, and who is given a verdict."""

import asyncio

import pytest

from elastic_agent.agent.agent import Misfit
from elastic_agent.code import FileSet, WorkerNotes
from rendezvous.core import orders, updates
from rendezvous.errors import UsageError
from rendezvous.records.nodes import Exclusion
from tests.simulation.story import story


def scripts(world):
    return [worker.script for worker in world.running]


def events(world):
    return [event.type for event in world.events if event.type not in ("started", "restarting")]


async def launch(world, **arguments_by_node):
    started = [world.start(node, arguments=given) for node, given in arguments_by_node.items()]
    await asyncio.sleep(3)
    return started


async def deploy(world, script):
    world.disk.script = script
    await world.order(lambda gang: orders.restart(gang, gang.job.round, ""))
    await asyncio.sleep(3)


async def reach(world, step):
    for worker in world.running:
        worker.reached = step
    await asyncio.sleep(2)


@story("")
async def test_a_spare_with_another_argument_is_refused_at_once(world):
    await launch(world, a={"--lr": "1", "--name": "a"}, b={"--lr": "1", "--name": "b"})
    stray, spare = await launch(world, c={"--lr": "2", "--name": "c"}, d={"--lr": "1"})
    assert isinstance(stray.refusal, UsageError) and "(--lr)" in str(stray.refusal)
    world.running[0].end(signal=9)
    await asyncio.sleep(3)
    assert spare.worker.is_alive and events(world) == ["other_arguments"]


@story("", size=3)
async def test_one_that_came_before_the_first_round_leaves_when_that_shows_the_arguments(world):
    [early] = await launch(world, early={"--lr": "2"})
    early.link.set_cut(True)
    await asyncio.sleep(30)
    await launch(world, a={"--lr": "1"}, b={"--lr": "1"}, c={"--lr": "1"})
    for worker in world.running:
        worker.end(exit_code=0)
    await asyncio.sleep(3)
    early.link.set_cut(False)
    await asyncio.sleep(10)
    assert world.job.phase == "succeeded" and isinstance(early.result.outcome, Misfit)


@story("")
async def test_each_seat_goes_to_the_spare_that_has_its_very_arguments(world):
    first = await launch(world, a={"--node_rank": "0"}, b={"--node_rank": "1"})
    expected = [
        "d" if worker.process is first[0] else "c"
        for worker in sorted(world.running, key=lambda w: w.rank)
    ]
    await launch(world, c={"--node_rank": "1"}, d={"--node_rank": "0"})
    for process in first:
        process.kill(silently=False)
    await asyncio.sleep(30)
    assert (world.seated, events(world)) == (expected, [])


@story("", size=1)
async def test_a_verdict_is_repeated_to_a_new_pod_and_not_to_a_second_launch_in_one(world):
    first = world.start("a", starter="pod1")
    await asyncio.sleep(3)
    first.worker.end(exit_code=0)
    await asyncio.sleep(3)
    late = world.start("a", starter="pod2")
    await asyncio.sleep(3)
    assert late.result.is_replay
    world.job = None  # A second run is expected.
    second = world.start("a", starter="pod1")
    await asyncio.sleep(3)
    assert second.worker.is_alive and second.worker.run != first.worker.run


@story("ab")
async def test_the_launched_code_outlives_every_agent_that_has_read_it(world):
    world.disk.script = "edited"
    for old, node in zip(list(world.living), "cd", strict=True):
        world.start(node)
        await asyncio.sleep(3)
        old.kill(silently=False)
        await asyncio.sleep(10)
    assert (sorted(world.seated), scripts(world)) == (["c", "d"], ["launched"] * 2)


@story("ab", timeouts={"join": 100})
async def test_a_file_that_cannot_be_kept_is_waited_for(world):
    async def edit_and_crash():
        world.disk.wrapper = "edited"
        world.running[0].end(signal=9)
        await asyncio.sleep(50)
        assert not world.running and "run.sh has changed on a, b" in world.job.reason

    await edit_and_crash()
    world.disk.wrapper = "launched"
    await asyncio.sleep(3)
    assert (len(world.running), events(world)) == (2, ["code_changed"])
    await edit_and_crash()
    await asyncio.sleep(60)
    assert world.job.phase == "failed" and "run.sh has changed" in world.job.reason


@story("ab")
async def test_new_pods_that_find_an_edit_wait_for_an_order(world):
    for process in world.living:
        process.kill(silently=False)
    world.disk.script = "edited"
    await asyncio.sleep(30)
    world.start("c"), world.start("d")
    await asyncio.sleep(60)
    assert not world.running and "train.py has changed on c, d" in world.job.reason
    await deploy(world, "edited")
    assert scripts(world) == ["edited"] * 2


@story("abc", max_restarts=0)
async def test_an_update_that_fails_is_undone_at_no_cost_and_blames_no_node(world):
    await reach(world, 100)
    await deploy(world, "broken")
    assert [(w.script, w.rules.trial_until) for w in world.running] == [("broken", 105)] * 2
    await reach(world, 100 + updates.TRIAL_STEPS)
    world.running[0].end(exit_code=1)
    await asyncio.sleep(5)
    job = world.job
    assert (scripts(world), world.seated, job.training.reached) == (
        ["launched"] * 2,
        ["a", "b"],
        100,
    )
    assert (job.counters.budget_used, job.suspects, events(world)) == (0, (), ["update_failed"])
    assert [worker.rules.undone_version for worker in world.running] == [2, 2]
    assert "THE UPDATE WAS UNDONE" in job.warnings[0]


@story("abc")
async def test_an_update_that_has_trained_a_few_steps_stays_through_a_fault(world):
    await reach(world, 100)
    await deploy(world, "better")
    world.disk.script = "later"
    for worker in world.running:  # The crash comes before seat 0 has told of this step.
        worker.reached = 101 + updates.TRIAL_STEPS
    world.running[0].end(exit_code=1)
    await asyncio.sleep(5)
    assert (scripts(world), events(world)) == (["better"] * 2, ["updated"])
    assert (world.job.counters.budget_used, world.running[0].rules.undone_version) == (1, 0)


@story("abc")
async def test_a_trial_goes_on_after_a_lost_node_and_the_spare_can_go_back_too(world):
    await reach(world, 100)
    await deploy(world, "broken")
    await reach(world, 102)
    world.processes[1].kill(silently=False)
    await asyncio.sleep(5)
    assert (world.seated, scripts(world)) == (["a", "c"], ["broken"] * 2)
    await deploy(world, "broken too")
    world.running[0].end(exit_code=1)
    await asyncio.sleep(5)
    assert (scripts(world), world.job.training.reached) == (["launched"] * 2, 100)


@story("ab")
async def test_code_whose_steps_cannot_be_seen_passes_by_its_time(world):
    await deploy(world, "better")
    assert world.job.code.update
    await asyncio.sleep(updates.TRIAL_WORK + 3)
    assert (world.job.code.update, events(world)) == (None, ["updated"])


@story("ab")
async def test_a_restart_with_no_edit_is_no_update(world):
    await deploy(world, "launched")
    world.running[0].end(exit_code=1)
    await asyncio.sleep(5)
    assert (world.job.counters.budget_used, events(world)) == (1, [])


DRAIN_B = Exclusion(node="b", reason="", order="drain")
PLUGIN = WorkerNotes(FileSet("", {"plugin.py": b""}))


async def import_late(world, code):
    """Let the workers of one agent import a module. Return as soon as the job names that agent."""
    code.notes = PLUGIN
    await world.changed.until(lambda: world.job.code.current.origins[0].modules == 2)


def files(world):
    return [worker.assignment.env["files"] for worker in world.running]


@pytest.mark.parametrize(("silently", "seconds"), [(False, 4), (True, 30)])
def test_a_spare_gets_a_late_module_although_the_agent_that_it_asks_first_dies(silently, seconds):
    @story("abc")
    async def test(world):
        a, b, _ = world.disk.agents
        await import_late(world, b)
        world.processes[1].kill(silently=silently)
        a.notes = PLUGIN
        await asyncio.sleep(seconds)
        assert (world.seated, files(world)) == (["a", "c"], ["plugin.py train.py"] * 2)

    test()


@story("abc", idles=True)
async def test_a_spare_fetches_a_late_module_from_a_node_that_is_not_excluded(world):
    a, b, _ = world.disk.agents
    b.is_reachable = lambda: False
    await import_late(world, b)
    a.notes = PLUGIN
    await world.order(lambda gang: orders.take_out(gang, DRAIN_B))
    await asyncio.sleep(5)
    assert (world.seated, files(world)) == (["a", "c"], ["plugin.py train.py"] * 2)


def test_a_spare_that_cannot_reach_a_live_agent_says_that_it_uses_its_own_modules(caplog):
    @story("abc")
    async def test(world):
        a, _, _ = world.disk.agents
        a.is_reachable = lambda: False
        await import_late(world, a)
        world.processes[1].kill(silently=False)
        await asyncio.sleep(30)
        assert (world.seated, files(world)) == (["a", "c"], ["plugin.py train.py", "train.py"])

    test()
    assert caplog.text.count("will read those from this node's disk") == 1
