"""One node that is half broken, and faults that are no node's."""

import asyncio
import logging
import random

import pytest

from elastic_agent.policy.model import RestartPolicy
from rendezvous.core import orders
from rendezvous.core.gang import MAX_PARTNER_LISTS
from rendezvous.util.aio import now
from tests.simulation import clock, flaws
from tests.simulation.story import story
from tests.simulation.world import KEYS, World
from tests.support import outputs

HANG = {"timeouts": {"hang": 5}}
FILE_GONE = "OSError: [Errno 116] Stale file handle: '/shared/shard-3'"


def messages(world, kind):
    return [event.message for event in world.events if event.type == kind]


async def one_bad_node(kind, seed):
    chance = random.Random(seed)
    size, spares = chance.choice([2, 3, 3, 4, 6]), chance.choice([1, 1, 2])
    world = World(chance, size, RestartPolicy(**HANG), trouble=chance.choice([0, 0.03]))
    nodes = [f"node{number}" for number in range(size + spares)]
    bad = chance.choice(nodes[:size])
    if chance.random() < 0.5:
        world.flaws.give(bad, kind)
    for node in nodes:
        world.start(node)
        await asyncio.sleep(0.2)
    await asyncio.sleep(chance.uniform(5, 20))
    if bad not in world.flaws.of_nodes:
        bad = chance.choice(world.seated)
        world.flaws.give(bad, kind)
    await asyncio.sleep(90)

    world.require(world.job.restarts <= 2, "it took more than two restarts")
    world.require(len(world.seated) == size and bad not in world.seated, "it is still in the gang")
    world.require(world.excluded <= {bad}, "a healthy node is excluded")
    world.require(set(world.job.suspects) <= {bad}, "a healthy node is suspect")
    if kind in flaws.BAD_LINKS[:3]:
        world.require(world.excluded == {bad} or not world.job.restarts, "TCP has not found it")
    return world.broken


@pytest.mark.parametrize("kind", flaws.KINDS)
def test_a_bad_node_is_out_within_two_restarts_and_no_healthy_one_is_blamed(kind, caplog):
    caplog.set_level(logging.CRITICAL)
    broken = {}
    for seed in range(12):
        random.seed(seed)
        broken[seed] = clock.run(one_bad_node(kind, seed))
    assert {seed: promises for seed, promises in broken.items() if promises} == {}


@story("abcd", size=3, **HANG)
async def test_an_ordinary_restart_tests_no_link(world):
    world.running[1].end(signal=11)
    await asyncio.sleep(5)
    world.running[0].is_stuck = True
    await asyncio.sleep(15)
    assert (world.job.restarts, world.flaws.tested) == (2, [])


@story("abcd", size=3, **HANG)
async def test_a_bad_fabric_port_is_found_by_a_collective_in_the_second_round(world):
    world.flaws.give("c", "has a bad fabric port")
    await world.changed.until(lambda: world.job.restarts == 1)
    assert not any(has_collective for _, has_collective in world.flaws.tested)
    await asyncio.sleep(60)
    assert (world.excluded, world.job.restarts, world.job.counters.budget_used) == ({"c"}, 2, 2)
    assert "its links to b, d have failed a test" in world.job.cause.error
    assert not any(key.startswith(KEYS.all_partners) for key in world.etcd.snapshot()[1])


@story("abcd", size=3, **HANG)
async def test_with_a_full_device_nobody_is_excluded_and_the_spare_tries_each_seat(world):
    world.flaws.full_devices = set("abd")
    world.flaws.give("c", "has a bad fabric port")
    await asyncio.sleep(120)
    moves = [message.rpartition(": ")[2] for message in messages(world, "started")[1:]]
    assert moves == ["seat 0 moves to d.", "seat 1 moves to a.", "seat 2 moves to b."]
    assert (world.excluded, world.job.suspects, world.job.phase) == (set(), (), "running")


@story("abcde", size=4, **HANG)
async def test_a_node_whose_own_error_names_the_network_is_the_first_to_be_swapped(world):
    error = "RuntimeError: NCCL error: unhandled system error"
    for node in "cb":
        world.flaws.error_of = lambda worker, node=node: worker.process.node == node and error
        world.flaws.on_start(next(w for w in world.running if w.process.node == node))
        await asyncio.sleep(10)
        assert node not in world.seated
        await world.order(lambda gang: orders.restart(gang, gang.job.round, ""))
        await asyncio.sleep(10)
    assert (world.job.restarts, world.excluded) == (4, set())


@story("abc", health_check=["check"], **HANG)
async def test_a_spare_that_is_slow_to_get_ready_is_still_the_third_partner(world):
    world.processes[2].health_check_takes = 3
    world.flaws.give("b", "is cut off")
    await asyncio.sleep(30)
    assert (world.job.restarts, world.excluded) == (1, {"b"})


@story("ab", max_restarts=2, **HANG)
async def test_with_no_third_partner_nobody_is_excluded(world):
    world.flaws.give("b", "is cut off")
    await asyncio.sleep(120)
    assert (world.job.phase, world.excluded) == ("failed", set())


@story("abcd", size=3, **HANG)
async def test_a_network_that_is_down_everywhere_excludes_nobody(world):
    for node in "abcd":
        world.flaws.give(node, "drops large packets")
    await asyncio.sleep(30)
    world.flaws.of_nodes.clear()
    await asyncio.sleep(30)
    assert (world.job.phase, world.excluded, world.job.suspects) == ("running", set(), ())


@story("abcd", size=3, **HANG)
async def test_a_test_of_the_network_outlives_its_arbiter_and_does_not_blame_its_partners(world):
    world.flaws.give("b", "is cut off")
    world.start("e")
    await world.changed.until(lambda: world.job.search.network_test)
    world.processes[0].kill(silently=False)
    await asyncio.sleep(90)
    assert (world.excluded, sorted(world.seated)) == ({"b"}, ["c", "d", "e"])


def test_each_agent_tests_four_links_at_any_size():
    size = MAX_PARTNER_LISTS + 5
    nodes = [f"n{number}" for number in range(size + 1)]

    @story(nodes, size=size, arriving_every=0.01, timeouts={"hang": 2})
    async def cut_one_off(world):
        world.flaws.give("n70", "is cut off")
        await world.changed.until(lambda: world.job.restarts)
        assert sorted(node for node, _ in world.flaws.tested) == sorted(nodes * 4)
        assert world.excluded == {"n70"}

    cut_one_off()


def stragglers_of(world):
    return [(straggler.node, straggler.rank) for straggler in world.job.present_stragglers]


@story("abcde", size=4)
async def test_a_slow_rank_is_named_once_and_until_it_has_caught_up(world):
    world.flaws.slowness = {"c": 1.5}
    await asyncio.sleep(920)
    assert (stragglers_of(world), world.job.restarts) == ([("c", 2)], 0)
    [message] = messages(world, "straggler")
    assert message.startswith("rank 2 on c is a straggler")
    world.flaws.slowness = {"c": 1.0}
    await asyncio.sleep(600)
    assert stragglers_of(world) == []


@story("abcd", size=4, stragglers={"window": 60})
async def test_a_rank_that_is_a_little_slow_or_slow_for_a_moment_is_not_named(world):
    world.flaws.slowness = {"c": 1.1}
    await asyncio.sleep(130)
    world.flaws.slowness = {"a": 100}
    await asyncio.sleep(15)
    world.flaws.slowness = {"c": 1.1}
    await asyncio.sleep(120)
    assert messages(world, "straggler") == []


@story("ab", stragglers={"action": "ignore", "window": 10})
async def test_stragglers_can_be_ignored(world):
    world.flaws.slowness = {"a": 3}
    await asyncio.sleep(60)
    assert messages(world, "straggler") == []


REPLACE = {"stragglers": {"action": "replace", "window": 20}}


@story("abc", size=3, max_restarts=0, **REPLACE)
async def test_a_straggler_is_replaced_for_free_once_a_spare_is_ready_and_does_not_return(world):
    world.flaws.slowness = {"b": 2}
    await asyncio.sleep(50)
    assert (stragglers_of(world), world.job.restarts) == ([("b", 1)], 0)
    world.start("d")
    await asyncio.sleep(50)
    assert (world.seated, stragglers_of(world), world.job.stop.planned) == (list("adc"), [], True)
    world.flaws.slowness["c"] = 2
    await asyncio.sleep(50)
    assert (stragglers_of(world), world.job.restarts, world.excluded) == ([("c", 2)], 1, set())


@story("abcde", size=3, **REPLACE)
async def test_slowness_that_follows_the_seat_is_the_scripts(world):
    world.flaws.slowness = {0: 2}
    await asyncio.sleep(150)
    named, explained = messages(world, "straggler")
    assert "rank 0 on a is a straggler" in named and "the cause is in the script" in explained
    assert (world.job.restarts, world.job.suspects, stragglers_of(world)) == (1, (), [])


@story("abcde", **REPLACE)
async def test_a_later_slow_node_in_the_same_seat_is_not_taken_for_the_script(world):
    world.flaws.slowness = {"a": 2, "d": 2}
    await world.changed.until(lambda: world.job.stage == (2, 1))
    await asyncio.sleep(5)
    world.processes[2].agent.stop(15)
    await asyncio.sleep(60)
    assert (world.seated, world.job.restarts) == (["e", "b"], 3)


CHECKED = {"health_check": ["check"]}


@pytest.mark.parametrize("lasts", [0.15, 0.3, 0.5, 10, 200])
def test_a_health_check_that_fails_everywhere_excludes_nobody_whenever_it_ends(lasts):
    @story("abcd", size=3, **CHECKED)
    async def outage(world):
        world.sicknesses = dict.fromkeys("abcd", "no /shared")
        world.running[1].end(signal=9)
        await world.changed.until(lambda: world.job.phase == "restarting")
        await asyncio.sleep(lasts)
        if lasts >= 10:
            assert world.job.phase == "waiting"
            [message] = messages(world, "waiting")
            assert "the health check fails on a, b, c, d (" in message and "no /shared" in message
        for node in "dacb":  # They come out of it at different moments.
            del world.sicknesses[node]
            await asyncio.sleep(4 if lasts >= 10 else 0)
        await asyncio.sleep(10)
        assert (world.excluded, world.job.stage) == (set(), (2, 1))
        assert lasts < 10 or world.seated == list("abc")

    outage()


@story("", size=2, **CHECKED)
async def test_a_node_that_still_fails_when_the_outage_is_over_is_excluded(world):
    world.sicknesses = dict.fromkeys("abc", "it is broken")
    for node in "abc":
        world.start(node)
        await asyncio.sleep(5)
    await asyncio.sleep(100)
    world.sicknesses = {"a": "it is broken"}
    await asyncio.sleep(45)
    assert (world.excluded, sorted(world.seated)) == ({"a"}, ["b", "c"])


@story("", timeouts={"join": 100}, **CHECKED)
async def test_the_wait_for_a_health_check_has_a_bound(world):
    world.sicknesses = dict.fromkeys("ab", "no /shared")
    world.start("a"), world.start("b")
    await asyncio.sleep(105)
    assert (world.job.phase, world.excluded) == ("failed", set())
    assert "no /shared" in world.job.reason


@story("ab", **CHECKED)
async def test_spares_that_come_in_a_long_outage_are_not_excluded_one_by_one(world):
    for node in "cde":
        world.sicknesses[node] = "no /shared"
        world.start(node)
        await asyncio.sleep(60)
    assert (world.excluded, world.job.restarts) == ({"c"}, 0)
    assert set(world.health_checks[2:]) == set("cde"), "no check may run beside workers"


NO_GPU = "RuntimeError: CUDA unknown error"
RULE = {"rules": [{"when": {"stderr": "KeyError"}, "action": "replace_node"}]}


@pytest.mark.parametrize("error", [NO_GPU, "KeyError: 'shard 3'"])
def test_an_error_that_follows_the_seat_stops_at_the_second_node_and_frees_the_first(error):
    @story("abcde", idles=True, **RULE)
    async def follow(world):
        world.flaws.error_of = lambda worker: worker.rank == 1 and error
        world.flaws.on_start(world.processes[1].worker)
        await asyncio.sleep(120)
        assert (world.job.phase, world.excluded) == ("failed", set())
        changes = [(e.type, e.node) for e in world.events if e.type in ("excluded", "revived")]
        assert changes == [("excluded", "b"), ("revived", "b")]
        assert "followed the seat" in world.job.reason

    follow()


@pytest.mark.parametrize(("error", "apart"), [(outputs.ECC, 5), (outputs.ECC, 620), (NO_GPU, 620)])
def test_two_nodes_that_break_in_one_seat_are_both_excluded(error, apart):
    @story("abcd")
    async def break_twice(world):
        for _ in range(2):
            await asyncio.sleep(apart)
            max(world.running, key=lambda w: w.rank).end(exit_code=1, recorded=error)
        await asyncio.sleep(30)
        assert (world.excluded, world.seated) == ({"b", "c"}, ["a", "d"])
        assert [e.cause.kind for e in world.events if e.type == "restarting"] == ["hardware"] * 2

    break_twice()


@pytest.mark.parametrize(("away", "restarts"), [(5, 2), (30, 3), (300, 5)])
def test_the_default_budget_outlasts_a_file_system_that_is_away(away, restarts):
    @story("abcd", size=3)
    async def outage(world):
        await asyncio.sleep(20)
        back = now() + away
        world.flaws.error_of = lambda worker: now() < back and FILE_GONE
        for worker in world.running:
            world.flaws.on_start(worker)
        await asyncio.sleep(1.5 * away + 20)
        assert (world.job.phase, world.job.restarts, len(world.running)) == ("running", restarts, 3)

    outage()


@pytest.mark.parametrize("failing_ranks", [(0,), (0, 1)])
def test_the_default_budget_outlasts_an_outage_at_the_launch(failing_ranks):
    @story("")
    async def outage(world):
        back = now() + 300
        world.flaws.error_of = lambda w: w.rank in failing_ranks and now() < back and FILE_GONE
        world.start("a"), world.start("b")
        await asyncio.sleep(450)
        assert (world.job.phase, world.job.restarts, len(world.running)) == ("running", 5, 2)

    outage()


@story("")
async def test_a_script_that_has_never_trained_fails_without_pauses(world):
    world.flaws.error_of = lambda worker: "KeyError: 'lr'"
    world.start("a"), world.start("b")
    await asyncio.sleep(10)
    assert (world.job.phase, world.job.restarts) == ("failed", 5)


@story("ab")
async def test_one_nodes_error_gets_no_pause(world):
    await asyncio.sleep(20)
    world.flaws.error_of = lambda worker: worker.rank == 1 and "KeyError: 'lr'"
    world.flaws.on_start(world.processes[1].worker)
    await asyncio.sleep(25)
    assert world.job.phase == "failed"
    assert not any("pause" in message for message in messages(world, "restarting"))


@pytest.mark.parametrize("ranks", [(0, 0, 0, 0), (0, 1, 0, 1)])
def test_a_seat_stays_rather_than_go_back_to_a_spare_that_has_always_failed(ranks):
    @story("abc", max_restarts=9)
    async def crashes(world):
        world.flaws.give("c", "crashes")
        for rank in ranks:
            await asyncio.sleep(20)
            next(worker for worker in world.running if worker.rank == rank).end(signal=9)
        await asyncio.sleep(20)
        assert (world.job.restarts, world.seated) == (len(ranks) + 1, ["a", "b"])

    crashes()


@story("abc", max_restarts=9)
async def test_a_node_that_keeps_crashing_goes_even_if_the_spare_has_crashed_once(world):
    await asyncio.sleep(20)
    world.processes[0].worker.end(signal=9)
    await asyncio.sleep(20)
    world.flaws.give("b", "crashes")
    await asyncio.sleep(20)
    assert (world.job.restarts, world.seated) == (3, ["c", "a"])
