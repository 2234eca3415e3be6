"""Steps that go wrong: the trials and their verdicts, strikes, drift and rollbacks.

SIMULATED_ORDERS=5000 runs more orders of faults, and SEED=n one with its log.
"""

import asyncio
import os
import random

import pytest

from elastic_agent.policy.model import RestartPolicy
from rendezvous.core import bad_steps, orders, rollbacks, strikes
from rendezvous.records.bad_steps import RollbackOrder
from rendezvous.util.aio import now, within
from tests.simulation import clock
from tests.simulation.state import Training
from tests.simulation.steps import Spoiler
from tests.simulation.story import broken_promises_by_seed
from tests.simulation.test_state import TIME_LIMIT, events, on, requeue
from tests.simulation.world import World

ORDERS = int(os.environ.get("SIMULATED_ORDERS", 20))
SKIP = {"action": "skip"}
CLEAN = frozenset()


def simulate(*spoilers, nodes="ab", size=2, script=None, training=None, **policy):
    """Run a job of 24 steps to its end, with `script` beside it. Seat 0 is on node a, and so on."""

    async def main():
        settings = {"timeouts": {"node_lost": 4, "join": 30}, "placement": {"reuse_after": 0}}
        world = World(random.Random(0), size, RestartPolicy(**settings | policy))
        vars(Training(world)).update(last_step=24, spoilers=spoilers)
        vars(world.training).update(training or {})
        for node in nodes:
            world.start(node)
            await asyncio.sleep(0.2)
        if script:
            await script(world)
        await until(world, lambda: world.job.verdict, 300)
        world.told = await world.history()
        await asyncio.sleep(1)
        assert world.broken == []
        return world

    random.seed(0)
    return clock.run(main())


async def until(world, condition, seconds=60):
    deadline = now() + seconds
    while not condition():
        assert now() < deadline, world.job.reason
        await asyncio.sleep(0.02)


def verdicts(world):
    return [(e.verdict, e.step, e.node) for e in world.events if e.type == "bad_step" and e.verdict]


def seatings(world):
    """The nodes of each round, by rank."""
    rounds = sorted(world.training.rounds)
    workers = sorted(world.workers, key=lambda worker: worker.rank)
    return ["".join(w.process.node for w in workers if w.round == number) for number in rounds]


def assert_succeeded(world, marks=CLEAN, excluded="", charged=0):
    assert (world.job.phase, world.training.result) == ("succeeded", marks), world.job.reason
    assert (world.excluded, world.job.counters.budget_used) == (set(excluded), charged)
    if not charged:
        assert {*world.job.suspects, *world.told["faults_by_node"]} <= set(excluded)


def assert_failed_blaming_nobody(world, saved):
    assert (world.job.phase, world.training.saved) == ("failed", saved), world.job.reason
    assert not (world.excluded or world.job.suspects or world.told["faults_by_node"])
    assert world.job.counters.budget_used == 0
    assert "--max-restarts" not in world.job.reason


def adds_a_node(name):
    async def script(world):
        await until(world, lambda: world.excluded, 200)
        world.start(name)

    return script


def in_stage(world, stage):
    trial = world.job.bad_steps.trial
    return trial and trial.stage == stage and world.job.phase == "running"


# The verdicts


@pytest.mark.parametrize("nodes", ["ab", "abs"])
def test_a_step_that_is_clean_on_the_same_nodes_was_transient(nodes):
    world = simulate(Spoiler(11, seat=1, times=1), nodes=nodes, max_restarts=1)
    assert_succeeded(world)
    assert (verdicts(world), seatings(world)) == ([("transient", 11, "b")], ["ab", "ab"])
    assert world.job.history("b").struck_at


@pytest.mark.parametrize("lasts", [False, True])
def test_a_step_that_is_clean_on_a_spare_excludes_the_node(lasts):
    world = simulate(Spoiler(11, node="b", lasts=lasts), nodes="abs")
    assert_succeeded(world, excluded="b")
    assert (verdicts(world), seatings(world)) == ([("hardware", 11, "b")], ["ab", "ab", "as"])


@pytest.mark.parametrize("seat", [1, None], ids=["in one seat", "in any seat"])
def test_with_no_spare_a_swap_finds_the_bad_node(seat):
    world = simulate(Spoiler(11, node="b", seat=seat), script=adds_a_node("n"))
    assert_succeeded(world, excluded="b")
    assert verdicts(world) == [("hardware", 11, "b")]
    assert seatings(world) == ["ab", "ab", "ba", "na"]


@pytest.mark.parametrize(("nodes", "moved"), [("abs", "as"), ("ab", "ba")])
def test_a_bad_batch_fails_the_job_with_the_last_good_step_saved(nodes, moved):
    world = simulate(Spoiler(11, seat=1), nodes=nodes)
    assert_failed_blaming_nobody(world, saved=10)
    assert [verdict[:2] for verdict in verdicts(world)] == [("data_or_model", 11)]
    assert seatings(world) == ["ab", "ab", moved]
    assert "step 11 went wrong on rank 1" in world.job.reason


def test_with_no_other_node_the_cause_is_unknown():
    world = simulate(Spoiler(11, seat=1), nodes="aa")
    assert_failed_blaming_nobody(world, saved=10)
    assert (verdicts(world), seatings(world)) == ([("unknown", 11, "a")], ["aa", "aa"])


def test_a_nan_that_begins_on_every_node_is_repeated_once():
    world = simulate(Spoiler(11), nodes="abs")
    assert_failed_blaming_nobody(world, saved=10)
    assert (verdicts(world), seatings(world)) == ([("data_or_model", 11, None)], ["ab", "ab"])


@pytest.mark.parametrize("delays", [(0, 1.5, 1.9), (1.9, 0, 1), (5, 5, 0)])
def test_late_reports_do_not_change_the_suspect(delays):
    late = {"notices_after": lambda worker: delays[worker.rank]}
    world = simulate(Spoiler(11, node="c"), nodes="abcs", size=3, training=late)
    assert_succeeded(world, excluded="c")
    assert seatings(world) == ["abc", "abc", "abs"]


def test_a_node_is_not_excluded_for_one_fault_in_another_nodes_trial():
    second = Spoiler(11, node="b", times=0)

    async def script(world):
        await until(world, lambda: in_stage(world, "same_nodes"))
        second.times = 1

    world = simulate(Spoiler(11, node="a", times=1), second, nodes="abs", script=script)
    assert_succeeded(world)
    assert verdicts(world) == [("transient", 11, "b")]


def test_a_transient_fault_before_a_bad_batch_does_not_make_it_the_nodes():
    earlier = Spoiler(9, node="b", times=0)

    async def script(world):
        await until(world, lambda: in_stage(world, "same_nodes"))
        earlier.times = 1

    world = simulate(Spoiler(11, seat=1), earlier, nodes="abs", script=script, bad_steps=SKIP)
    assert_succeeded(world, {11})


def test_the_trials_are_bounded_when_the_fault_wanders():
    wandering = Spoiler(11, seat=0)

    async def script(world):
        while not world.job.verdict:
            wandering.seat = world.job.round % 3
            await asyncio.sleep(0.05)

    world = simulate(wandering, nodes="abc", size=3, script=script)
    assert_failed_blaming_nobody(world, saved=10)
    assert world.job.restarts == bad_steps.MAX_TRIALS


# The policy


@pytest.mark.parametrize("nodes", ["abs", "ab", "aa"])
def test_skip_leaves_the_update_out_in_every_later_replay(nodes):
    async def script(world):
        await until(world, lambda: world.job.bad_steps.skipped and world.training.step == 11)
        world.running[0].end(signal=9)

    world = simulate(Spoiler(11, seat=1), nodes=nodes, script=script, bad_steps=SKIP)
    assert_succeeded(world, {11}, charged=1)
    assert world.training.restores[-2:] == [10, 10]
    assert len(verdicts(world)) == 1


def test_the_job_fails_once_max_skips_is_spent():
    world = simulate(Spoiler(11, seat=0, lasts=True), bad_steps=SKIP | {"max_skips": 2})
    assert_failed_blaming_nobody(world, saved=12)
    assert (world.job.bad_steps.skipped, world.training.on_disk[12]) == (((11, 12),), {11, 12})
    assert "max_skips allows no more than 2 skips" in world.job.reason


def test_ignore_checks_nothing():
    world = simulate(Spoiler(11), Spoiler(5, "drift", seat=0), bad_steps={"action": "ignore"})
    assert_succeeded(world, {"nan", "drift"})
    assert world.job.restarts == 0


@pytest.mark.parametrize("kind", ["nan", "drift"])
def test_max_restarts_0_allows_no_trial(kind):
    world = simulate(Spoiler(11, kind, seat=1, times=1), max_restarts=0, bad_steps=SKIP)
    assert_failed_blaming_nobody(world, saved=8)
    assert (world.job.restarts, verdicts(world)[0][0]) == (0, "unknown")


@pytest.mark.parametrize(
    ("step", "planted_at", "restores"), [(13, 10, [12, 12, 8]), (19, 14, [16, 16, 12])]
)
def test_an_older_state_is_tried_before_giving_up(step, planted_at, restores):
    """In the first case that is the older snapshot. In the second only a checkpoint is left."""
    training = {"save_every": 12 if step == 19 else 100, "save_seconds": 0.1}
    world = simulate(Spoiler(step, seat=1, planted_at=planted_at), nodes="abs", training=training)
    assert_succeeded(world)
    assert (verdicts(world)[0][:2], world.training.restores[1:]) == (("transient", step), restores)


def test_after_the_older_snapshot_one_checkpoint_is_tried():
    training = {"save_every": 4, "save_seconds": 0.1, "keep": 9}
    world = simulate(Spoiler(21, seat=1), training=training)
    assert_failed_blaming_nobody(world, saved=20)
    assert world.training.restores[1:4] == [20, 20, 16]
    assert world.job.restarts <= 4


# Strikes


@pytest.mark.parametrize("doubt", ["is_seen", "has_same_inputs"])
def test_a_strike_needs_the_rank_and_the_same_inputs(doubt):
    world = simulate(Spoiler(11, seat=1, times=1, **{doubt: False}))
    assert_succeeded(world)
    assert [verdict[0] for verdict in verdicts(world)] == ["transient"]
    assert not any(past.struck_at for past in world.job.nodes.values())


def two_transient_faults():
    return Spoiler(7, node="b", times=1), Spoiler(14, node="b", times=1)


def test_a_second_strike_excludes_the_node():
    world = simulate(*two_transient_faults(), nodes="abs")
    assert_succeeded(world, excluded="b")
    assert seatings(world) == ["ab", "ab", "ab", "as"]


def test_a_second_strike_waits_for_a_spare():
    async def script(world):
        await until(world, lambda: world.training.steps_run >= {30})
        assert (world.job.history("b").has_struck_out, world.excluded) == (True, set())
        world.start("s")

    world = simulate(*two_transient_faults(), script=script, training={"last_step": 50})
    assert_succeeded(world, excluded="b")


def test_a_strike_expires(monkeypatch):
    monkeypatch.setattr(strikes, "EXPIRES_AFTER", 0.5)
    assert_succeeded(simulate(*two_transient_faults(), nodes="abs"))


# A script that raises


@pytest.mark.parametrize("nodes", ["ab", "abs"])
@pytest.mark.parametrize("seat", [1, None], ids=["on one rank", "on all ranks"])
def test_an_exception_at_the_same_step_is_no_nodes_fault(seat, nodes):
    world = simulate(Spoiler(11, "raise", seat=seat), nodes=nodes, bad_steps=SKIP)
    assert (world.job.phase, verdicts(world)[0][:2]) == ("failed", ("data_or_model", 11))
    assert_failed_blaming_nobody(world, saved=world.training.saved)
    assert world.training.saved >= 8
    assert "in step 11: fix the script" in world.job.reason


def test_an_exception_on_all_ranks_is_the_scripts_whichever_ranks_get_to_report_it():
    late = {"notices_after": lambda worker: 9 * (worker.rank == worker.round % 3)}
    world = simulate(Spoiler(9, "raise"), nodes="abc", size=3, training=late)
    assert_failed_blaming_nobody(world, saved=8)
    assert verdicts(world)[0][:2] == ("data_or_model", 9)


def test_an_exception_that_follows_a_node_excludes_it():
    world = simulate(Spoiler(11, "raise", node="b"), script=adds_a_node("n"))
    assert_succeeded(world, excluded="b")
    assert verdicts(world) == [("hardware", 11, "b")]


def test_an_exception_that_comes_once_is_an_ordinary_restart():
    world = simulate(Spoiler(11, "raise", node="b", times=1))
    assert_succeeded(world, charged=1)
    assert verdicts(world) == []


def test_an_exception_on_all_nodes_does_not_clear_a_node_of_an_earlier_fault():
    async def script(world):
        await until(world, lambda: world.training.steps_run >= {30})
        on(world, "a").worker.end(signal=9)

    world = simulate(Spoiler(60, "raise"), script=script, training={"last_step": 70})
    assert (world.job.suspects, world.job.counters.budget_used) == (("a",), 1)


def test_an_io_error_gets_no_trials():
    error = "OSError: [Errno 5] Input/output error"
    world = simulate(Spoiler(11, "raise", seat=1, error=error), max_restarts=2)
    assert (world.job.phase, world.job.counters.budget_used, verdicts(world)) == ("failed", 2, [])


# Drift


def test_the_odd_replicas_node_is_excluded():
    world = simulate(Spoiler(10, "drift", node="b", times=1), nodes="abcs", size=3)
    assert_succeeded(world, excluded="b")
    assert (verdicts(world), world.training.restores) == ([("hardware", 12, "b")], [0, 8])


def test_of_two_replicas_neither_is_blamed():
    world = simulate(Spoiler(10, "drift", node="b", times=1), nodes="abs")
    assert_succeeded(world)
    assert (verdicts(world), world.training.restores) == ([("unknown", 12, None)], [0, 8])


def test_a_drift_that_comes_again_revives_the_node():
    world = simulate(Spoiler(10, "drift", seat=1), nodes="abcs", size=3)
    assert_succeeded(world, {"drift"})
    assert [verdict[0] for verdict in verdicts(world)] == ["hardware", "data_or_model"]
    assert any("REPLICAS DIFFER" in warning for warning in world.job.warnings)


# Rollback

SAVING = {"save_every": 8, "save_seconds": 0.1, "last_step": 44}


async def order_rollback(world, step=16, skip=None, at=34):
    await until(world, lambda: at in world.training.steps_run)
    wanted = RollbackOrder(step=step, skip=skip)
    await world.order(lambda gang: rollbacks.order(gang, wanted, ""))
    assert world.job.bad_steps.rollback == wanted


def test_a_rollback_sets_the_newer_checkpoints_aside_and_skips():
    world = simulate(script=lambda w: order_rollback(w, skip=(18, 19)), training=SAVING)
    assert_succeeded(world, {18, 19})
    assert (world.training.restores, world.training.set_aside) == ([0, 16], [24, 32])
    assert (len(events(world, "rolled_back")), world.job.bad_steps.skips_used) == (1, 0)


def test_a_rollback_to_a_step_that_is_not_kept_changes_nothing():
    world = simulate(script=lambda w: order_rollback(w, 8, (9, 40)), training=SAVING)
    assert_succeeded(world)
    assert (world.training.restores[-1] >= 32, world.training.set_aside) == (True, [])
    assert len(events(world, "rollback_failed")) == 1


@pytest.mark.parametrize("lost", ["a", "b"])
def test_a_rollback_survives_the_loss_of_a_node_as_it_restores(lost):
    async def script(world):
        await order_rollback(world, skip=(18, 18))
        process, roll_back = on(world, lost), world.training.roll_back

        def roll_back_and_die(step, round_):
            asyncio.get_running_loop().call_soon(lambda: process.kill(silently=False))
            return roll_back(step, round_)

        world.training.roll_back = roll_back_and_die

    world = simulate(nodes="abs", script=script, training=SAVING)
    assert_succeeded(world, {18}, charged=1)
    assert (world.training.restores, len(events(world, "rolled_back"))) == ([0, 16, 16], 1)


@pytest.mark.parametrize("then", ["restores", "saves"])
def test_a_spares_snapshots_from_before_a_rollback_no_longer_count(then):
    async def script(world):
        await until(world, lambda: 34 in world.training.steps_run)
        on(world, "b").worker.end(signal=9)  # Node b becomes a spare, with all of step 32.
        await order_rollback(world, at=36)
        await until(world, lambda: events(world, "rolled_back"))
        if then == "restores":
            on(world, "s").kill(silently=False)
        else:
            await world.order(lambda gang: orders.stop(gang, ""))

    world = simulate(nodes="abs", script=script, training=SAVING)
    if then == "restores":
        assert seatings(world)[-1] == "ab"
        assert world.training.restores[-1] < 24
    else:
        assert world.training.saved < 24
        assert not world.job.state.missed_save


def test_a_rollback_that_is_ordered_as_a_bad_step_ends_the_round_comes_first():
    async def script(world):
        await until(world, lambda: world.job.phase == "restarting")
        await order_rollback(world, skip=(35, 35))

    world = simulate(Spoiler(35), script=script, training=SAVING, max_restarts=0)
    assert_succeeded(world, {35})


def test_a_job_that_ends_before_its_rollback_keeps_the_wanted_checkpoint():
    async def script(world):
        await order_rollback(world, at=35)
        await world.order(lambda gang: orders.stop(gang, ""))

    world = simulate(script=script, training=SAVING)
    assert (world.job.phase, list(world.training.on_disk)) == ("stopped", [16, 24, 32])
    assert "THE ROLLBACK TO STEP 16 HAS FAILED" in events(world, "rollback_failed")[0]


# Requeues and the store


async def end_allocation(world):
    for process in world.living:
        process.agent.departure.begin(TIME_LIMIT)
    await requeue(world)
    await until(world, lambda: world.job.spec.requeues)


def test_a_requeue_keeps_the_skips_the_strikes_and_a_rollback_that_is_due():
    async def script(world):
        await order_rollback(world)
        await end_allocation(world)

    spoilers = Spoiler(3, node="b", times=1), Spoiler(19)
    world = simulate(*spoilers, script=script, training=SAVING, bad_steps=SKIP)
    assert_succeeded(world, {19})
    assert (world.training.restores[-1], world.job.bad_steps.skips_used) == (16, 1)
    assert (len(verdicts(world)), bool(world.job.history("b").struck_at)) == (2, True)


def test_a_requeue_in_a_trial_blames_no_node_of_the_old_allocation():
    async def script(world):
        await until(world, lambda: in_stage(world, "other_node"))
        await end_allocation(world)

    assert_succeeded(simulate(Spoiler(11, node="b", seat=1), script=script))


@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_swap_survives_the_loss_of_etcds_data(is_emptied):
    async def script(world):
        before = world.etcd.snapshot()
        await until(world, lambda: in_stage(world, "other_node") and world.seated == ["b", "a"])
        await world.lose_data(None if is_emptied else before)

    world = simulate(Spoiler(11, seat=1), script=script, bad_steps=SKIP)
    assert_succeeded(world, {11})
    assert seatings(world) == ["ab", "ab", "ba", "ba"]


@pytest.mark.parametrize("node", ["a", "b"])
def test_a_swap_survives_an_agent_that_is_cut_off_as_it_is_written(node):
    async def script(world):
        process = on(world, node)
        await world.changed.until(lambda: in_stage(world, "other_node"))
        process.disturbed_at = now() + 12
        process.link.set_cut(True)
        await asyncio.sleep(12)
        process.link.set_cut(False)

    world = simulate(Spoiler(11, seat=1), script=script, bad_steps=SKIP)
    assert (world.job.phase, world.training.result, world.excluded) == ("succeeded", {11}, set())


class Story:
    """Bad steps among other faults. Only the node "bad" ever computes a wrong result."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        policy = RestartPolicy(
            max_restarts="unlimited",
            bad_steps={"action": chance.choice(["fail", "skip", "skip"])},
            timeouts={"node_lost": 4, "stop_grace": 4},
            placement={"reuse_after": 0},
        )
        size, trouble = chance.choice([2, 2, 3]), chance.choice([0, 0, 0.03])
        self.world = world = World(chance, size, policy, trouble=trouble)
        self.training = training = Training(world, save_every=8)
        training.last_step, training.save_seconds = 30, 0.1
        training.notices_after = lambda worker: chance.uniform(0, 0.3)
        first, second = chance.sample(range(2, 28), 2)
        kind = chance.choice(["nan", "nan", "raise", "drift"])
        is_broken = kind != "drift" and chance.random() < 0.6
        of_the_node = Spoiler(first, kind, node="bad", times=1)
        if is_broken:
            of_the_node = Spoiler(first, kind, node="bad", lasts=chance.random() < 0.5)
        seat = chance.choice([None, *range(size)])
        self.batch = Spoiler(second, chance.choice(["nan", "nan", "raise"]), seat=seat)
        training.spoilers = [of_the_node, *([self.batch] if chance.random() < 0.5 else [])]
        self.snapshots, self.incidents = [None], 0

    async def run(self):
        world, chance, training = self.world, self.random, self.training
        nodes = ["bad", *(f"node{n}" for n in range(world.size - 1 + chance.randrange(2)))]
        for node in chance.sample(nodes, len(nodes)):
            world.start(node)
        await within(20, world.changed.until(lambda: world.job and world.job.restarts))
        faults = [self.kill_worker, self.lose_node, self.lose_arbiter, self.cut_off, self.outage]
        for _ in range(chance.randint(1, 3)):
            self.snapshots.append(world.etcd.snapshot())
            await asyncio.sleep(chance.expovariate(chance.choice([3, 0.7])))
            if world.living and not world.job.verdict:
                self.incidents += 1
                fault = chance.choice([*faults, self.lose_data, self.roll_back])
                await fault(chance.choice(world.living))
        deadline = now() + 300
        while not world.job.verdict and now() < deadline:
            if sum(not process.member.exclusion for process in world.living) < world.size:
                world.start(f"new{next(world.numbers)}")
            await asyncio.sleep(1)

        job, has_batch = world.job, self.batch in training.spoilers
        world.require(job.verdict, "the job never ended")
        world.require(job.restarts <= self.incidents + 16, "the trials went on and on")
        world.require(world.excluded <= {"bad"}, "a sound node was excluded")
        # The first of a node's exceptions, and of the batch's, may stay on the bill.
        raising = sum(spoiler.kind == "raise" for spoiler in training.spoilers)
        world.require(
            job.counters.budget_used <= self.incidents + 2 * raising, "a trial was charged"
        )
        must_fail = has_batch and (
            self.batch.kind == "raise" or world.policy.bad_steps.action == "fail"
        )
        if not training.was_lost:
            world.require(job.phase == ("failed" if must_fail else "succeeded"), job.reason)
        if job.phase == "succeeded":
            skipped = {self.batch.step} if has_batch else set()
            world.require(training.result == skipped, f"the result has {set(training.result)}")
        return world.broken

    async def kill_worker(self, process):
        if process.worker:
            process.worker.end(signal=9)

    async def lose_node(self, process):
        process.kill(silently=self.random.random() < 0.4)
        if len(self.world.living) < self.world.size:
            self.world.start(f"new{next(self.world.numbers)}")

    async def lose_arbiter(self, process):
        await self.lose_node(next((p for p in self.world.living if p.member.is_arbiter), process))

    async def cut_off(self, process):
        seconds = self.random.choice([1, 3, 8])
        process.disturbed_at = now() + seconds
        process.link.set_cut(True)
        await asyncio.sleep(seconds)
        process.link.set_cut(not process.is_alive)

    async def outage(self, process):
        self.world.etcd.set_down(True)
        await asyncio.sleep(self.random.choice([1, 4, 9]))
        self.world.etcd.set_down(False)

    async def lose_data(self, process):
        world = self.world
        if all(getattr(one.member, "job", None) == world.job for one in world.living):
            await world.lose_data(self.random.choice(self.snapshots))
            self.snapshots = [None]
            await asyncio.sleep(3)

    async def roll_back(self, process):
        wanted = RollbackOrder(step=min(self.training.on_disk, default=8))
        await self.world.order(lambda gang: rollbacks.order(gang, wanted, ""))


def test_no_sound_node_is_excluded_and_the_job_ends_in_any_order_of_faults(caplog):
    assert broken_promises_by_seed(Story, ORDERS, caplog) == {}
