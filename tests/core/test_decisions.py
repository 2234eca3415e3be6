"""The pure decisions, one case each."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_agent.policy.model import RestartPolicy
from elastic_agent.policy.rules import ConfiguredPolicy
from rendezvous.core import blame, hangs, node_records, store_loss
from rendezvous.core.decide import decide
from rendezvous.core.gang import MAX_LISTED_MOVES, MAX_MOVES, Gang, Timers, Wait
from rendezvous.core.timing import Timing
from rendezvous.core.writes import changes_for
from rendezvous.keys import Keys
from rendezvous.member.timeline import OUTAGE_SHARE
from rendezvous.records.agents import AgentRecord, Report, RoundProgress, Seat
from rendezvous.records.faults import Fault, RankState
from rendezvous.records.job import Job
from rendezvous.records.nodes import NodeHistory, NodeRecord
from rendezvous.records.spec import JobSpec, Task
from rendezvous.store import MAX_CHANGES
from tests.support.seeded import seeded

TASK = Task(role="r", script="s")
JUDGE = ConfiguredPolicy(RestartPolicy())


def stopped(seated, spares="", **job):
    """Round 1 has been stopped. Each letter is an agent, and in lower case its node."""
    job = Job(
        run="r", spec=JobSpec(size=len(seated), workers_per_seat=1), phase="restarting", **job
    )
    where = {
        a: {"agent": a, "node": a.lower(), "address": a, "task": TASK} for a in [*seated, *spares]
    }
    return Gang(
        job,
        members={a: AgentRecord(**where[a], ready_for=2, first_round=1) for a in where},
        seats={a: Seat(**where[a], number=n, role_index=n) for n, a in enumerate(seated)},
    )


def reporting(gang, **faults):
    def report(agent, fault):
        seat = gang.seats[agent]
        return Report(
            run="r", round=1, fault=Fault(agent=agent, node=seat.node, seat=seat.number, **fault)
        )

    return replace(gang, reports={agent: report(agent, fault) for agent, fault in faults.items()})


def without(gang, agent):
    return replace(
        gang, members={a: m for a, m in gang.members.items() if a != agent}, evicted={agent}
    )


CRASH, HARDWARE, VICTIM = {"kind": "crash"}, {"kind": "hardware"}, {"kind": "crash", "victim": True}


@pytest.mark.parametrize(
    ("faults", "node", "kind"),
    [
        ({"a": VICTIM, "b": CRASH, "c": CRASH}, "b", "crash"),
        ({"c": CRASH, "a": CRASH}, "c", "crash"),
        ({"a": CRASH, "b": HARDWARE}, "b", "hardware"),
        ({"b": VICTIM, "a": VICTIM}, "b", "crash"),
        ({"a": VICTIM, "b": VICTIM | {"timed_out": True}}, "b", "hang"),
        ({"a": HARDWARE, "b": HARDWARE, "c": HARDWARE}, "a", "crash"),
    ],
)
def test_the_cause_is_the_earliest_of_the_gravest(faults, node, kind):
    decision = decide(reporting(stopped("abc"), **faults), Timers(), JUDGE)
    assert (decision.job.cause.node, decision.job.cause.kind) == (node, kind)
    assert [e.node for e in decision.exclusions] == ([node] if kind == "hardware" else [])


NO_GPU = {"kind": "hardware", "widespread": True}


@pytest.mark.parametrize(
    ("seated", "spares", "broken", "excluded"),
    [
        ("abc", "", "b", "b"),
        ("abc", "", "ab", "ab"),
        ("abc", "d", "abc", ""),
        ("abcdefghij", "", "abcde", "abcde"),
        ("abcdefghij", "", "abcdef", ""),  # The rest have not got as far.
        ("a", "b", "a", "a"),
        ("a", "", "a", ""),
        ("aA", "", "aA", ""),
    ],
)
def test_a_node_whose_gpus_do_not_work_is_excluded_unless_that_is_so_everywhere(
    seated, spares, broken, excluded
):
    gang = reporting(stopped(seated, spares), **dict.fromkeys(broken, NO_GPU))
    assert sorted(e.node for e in decide(gang, Timers(), JUDGE).exclusions) == list(excluded)


def test_a_lost_node_is_graver_than_any_report():
    gang = without(reporting(stopped("abc"), a=CRASH), "c")
    assert decide(gang, Timers(), JUDGE).job.cause.kind == "node_lost"


def test_no_round_starts_while_an_agent_that_is_there_has_not_stopped():
    gang = reporting(stopped("ab"), a=CRASH)
    gang = replace(gang, members=gang.members | {"b": gang.members["b"].replace(ready_for=1)})
    assert decide(gang, Timers(), JUDGE).reason == "waiting for the workers on b to stop"


@pytest.mark.parametrize(
    ("spares", "suspects", "taker"),
    [("Bc", (), "c"), ("cd", ("c",), "d"), ("cd", ("d", "c"), "d"), ("B", (), "B")],
)
def test_a_lost_seat_goes_to_another_node_and_to_a_suspect_last(spares, suspects, taker):
    nodes = {node: NodeHistory(times_blamed=1) for node in suspects}
    decision = decide(without(stopped("ab", spares, nodes=nodes), "b"), Timers(), JUDGE)
    assert [(move.seat.number, move.seat.agent) for move in decision.moves] == [(1, taker)]


def test_after_an_outage_an_absence_is_not_believed_at_once():
    gang = replace(without(stopped("ab", "c"), "b"), evicted=set())
    gang = replace(gang, job=gang.job.replace(phase="running"))
    assert isinstance(decide(gang, Timers(settling=5), JUDGE), Wait)
    assert decide(gang, Timers(), JUDGE).job.phase == "restarting"


def test_a_thousand_bad_nodes_are_excluded_in_transactions_that_etcd_accepts():
    names = [f"n{number}" for number in range(1001)]
    gang = reporting(stopped(names, events=999), **dict.fromkeys(names[1:], HARDWARE))
    policy = ConfiguredPolicy(RestartPolicy(), "kubernetes")
    while not isinstance(decision := decide(gang, Timers(), policy), Wait):
        assert len(changes_for(Keys("/p", "j"), gang, decision, 0)) <= MAX_CHANGES
        excluded = gang.excluded | {exclusion.node: exclusion for exclusion in decision.exclusions}
        gang = replace(
            gang, job=decision.job, excluded=excluded, requests=gang.requests | decision.requests
        )
    assert (len(gang.excluded), len(gang.requests), gang.job.restarts) == (1000, 1000, 1)


@pytest.mark.parametrize(
    ("ranks", "culprit"),
    [
        ([("waiting", 9), ("outside", 8), ("waiting", 9)], 1),
        ([("outside", 9), ("outside", 9), ("outside", 8)], 2),  # NCCL's callers wait elsewhere.
        ([("outside", 8), ("stopped", 9), ("waiting", 9)], 1),
        ([("ended", 3), ("outside", 9)], 1),
        ([("waiting", 9), ("ended", 8)], 1),
        ([("waiting", 9), ("waiting", 8)], 1),
        ([("waiting", 9), ("waiting", 9)], None),
        ([("outside", 9), ("outside", 9)], None),
    ],
)
def test_the_culprit_of_a_hang(ranks, culprit):
    gang = stopped("abc"[: len(ranks)])
    reports = {
        agent: Report(
            run="r", round=1, rank_states=[RankState(rank=rank, state=state, counts={"0": count})]
        )
        for rank, (agent, (state, count)) in enumerate(zip(gang.seats, ranks, strict=True))
    }
    cause = hangs.with_culprit(replace(gang, reports=reports), Fault(kind="hang", victim=True))
    assert (None if cause.victim else cause.rank) == culprit


STUCK = {"state": "waiting", "counts": {"0": 8}, "device_stuck": True}


@pytest.mark.parametrize(
    ("ranks", "culprit", "blames_node"),
    [
        ([STUCK, {"state": "outside", "counts": {"0": 8}}, STUCK], 1, True),
        ([STUCK, STUCK, {"state": "silent", "counts": {"0": 30}}], 2, True),
        ([STUCK, STUCK, {"state": "ended", "counts": {"0": 8}}], 2, True),
        ([STUCK, STUCK, {"state": "waiting", "counts": {"0": 9}}], 2, False),
        ([STUCK, {"state": "outside", "counts": {"0": 8}}], 1, True),
        ([STUCK, STUCK, STUCK], None, False),
        ([{"state": "waiting", "counts": {"0": 9}}, STUCK], 1, True),
    ],
)
def test_when_most_gpus_look_stuck_as_in_a_cuda_graph_the_others_are_suspected(
    ranks, culprit, blames_node
):
    gang = stopped("abc"[: len(ranks)])
    reports = {
        agent: Report(run="r", round=1, rank_states=[RankState(rank=rank, **state)])
        for rank, (agent, state) in enumerate(zip(gang.seats, ranks, strict=True))
    }
    cause = hangs.with_culprit(replace(gang, reports=reports), Fault(kind="hang", victim=True))
    assert (None if cause.victim else cause.rank) == culprit
    assert blame.blames_node(cause) == blames_node


def test_a_stuck_gpu_is_blamed_before_a_rank_that_was_only_late_to_answer():
    rank_states = [
        RankState(rank=0, state="silent", counts={"0": 30}),
        RankState(rank=1, state="waiting", counts={"0": 9}),
        RankState(rank=2, state="waiting", counts={"0": 8}, device_stuck=True),
    ]
    assert hangs.by_suspicion(rank_states)[0].rank == 2


def records(run, epoch):
    return st.builds(
        Job,
        run=st.just(run),
        epoch=st.just(epoch),
        terms=st.just(JobSpec(size=2, workers_per_seat=1)),
        round=st.integers(1, 3),
        phase=st.sampled_from(["waiting", "running", "restarting"]),
        restored=st.integers(0, 2),
        serial=st.integers(0, 2),
    )


@settings(seeded, max_examples=200)
@given(records("one", "e1"), records("one", "e1") | records("two", "e2"))
def test_two_agents_never_overwrite_each_other_in_turn(ours, theirs):
    if store_loss.compare(ours, theirs) == "lost":
        assert ours.stage >= theirs.stage
        put_back = store_loss.restored(ours, theirs)
        assert store_loss.compare(ours, put_back) == "current"
        assert store_loss.compare(theirs, put_back) in ("current", "displaced")


@pytest.mark.parametrize("lost", [MAX_MOVES, 2 * MAX_MOVES + 1, MAX_LISTED_MOVES + 1])
def test_an_agent_whose_seat_moves_is_named_in_the_record_or_else_all_are_told_to_read(lost):
    names, spares = ([f"{kind}{number}" for number in range(lost)] for kind in "ns")
    gang, keys = stopped(["survivor", *names], spares), Keys("/p", "j")
    for name in names:
        gang = replace(without(gang, name), evicted=set(names))
    sent = []
    while gang.job.phase != "running":
        decision = decide(gang, Timers(), JUDGE)
        changes = changes_for(keys, gang, decision, 0)
        sent += [Job.decode(c.key, c.value) for c in changes if c.key == keys.job]
        gone = {move.former.agent for move in decision.moves}
        seats = {agent: seat for agent, seat in gang.seats.items() if agent not in gone}
        seats |= {move.seat.agent: move.seat for move in decision.moves}
        gang = replace(gang, job=sent[-1], seats=seats)
    if lost <= MAX_LISTED_MOVES:
        assert {agent for job in sent for agent in job.changes.moved} == {*names, *spares}
        assert not any(job.changes.reseating for job in sent)
    else:
        assert [job.changes.reseating for job in sent] == [True, False]


@settings(seeded, max_examples=200)
@given(st.integers(1, 10**5), st.floats(9, 3600))
def test_at_any_size_a_frozen_member_of_etcd_costs_no_lease_and_looks_like_no_outage(size, lost):
    timing = Timing(size, lost)
    assert timing.renew_every + timing.call_timeout < OUTAGE_SHARE * lost
    assert timing.call_timeout == 3 if size <= 768 else timing.call_timeout <= 10


@pytest.mark.parametrize(
    ("idle", "is_there", "is_hung"), [(0, True, False), (5, True, True), (0, False, True)]
)
def test_a_seat_that_has_just_finished_gives_the_others_their_full_time(idle, is_there, is_hung):
    report = Report(run="r", round=1, has_joined=True)
    reports = {"a": report.replace(finished=True, idle=idle), "b": report.replace(idle=5)}
    gang = replace(stopped("ab"), reports=reports)
    assert bool(hangs.hang(gang if is_there else without(gang, "a"), 5)) == is_hung


def test_each_failed_save_is_counted_once_whoever_is_the_arbiter():
    report = Report(run="r", round=1, failed_saves=2, save_error="step 20 is not saved")
    gang = replace(stopped("ab", failed_saves=5, failed_saves_of_round=1), reports={"a": report})
    decision = decide(gang, Timers(), JUDGE)
    assert [(e.type, e.message) for e in decision.events] == [
        ("save_failed", "step 20 is not saved.")
    ]
    assert decision.job.training.failed_saves == 6
    gang = replace(reporting(gang, b=CRASH), job=decision.job)
    job = decide(replace(gang, reports={**gang.reports, "a": report}), Timers(), JUDGE).job
    assert (job.round, job.training.failed_saves, job.training.failed_saves_of_round) == (2, 6, 0)


@pytest.mark.parametrize(("seen", "is_afresh"), [(40, True), (40, False), (0, True)])
def test_a_trainer_that_starts_over_is_announced_once(seen, is_afresh):
    gang = reporting(stopped("ab"), b=CRASH)
    members = {**gang.members, "b": gang.members["b"].replace(last_round={"trainer_step": seen})}
    job = decide(replace(gang, members=members), Timers(), JUDGE).job
    progress = RoundProgress(start=0, trainer_step=1, trainer_began_afresh=is_afresh)
    gang = replace(gang, job=job, reports={}, progress=progress)
    outcome = decide(gang, Timers(), JUDGE)
    if seen and is_afresh:
        [event] = outcome.events
        assert event.type == "started_over" and "at least 40 steps" in event.message
        outcome = decide(replace(gang, job=outcome.job), Timers(), JUDGE)
    assert isinstance(outcome, Wait)


def test_the_records_of_an_earlier_run_and_of_the_nodes_that_went_longest_ago_are_deleted():
    gang = stopped("ab")
    nodes = {
        member.node: node_records.arrival(member.replace(run="r"))
        for member in gang.members.values()
    }
    nodes["earlier"] = NodeRecord(run="other", node="earlier", agent="x")
    for n in range(node_records.KEPT_DEPARTURES + 3):
        nodes[f"n{n}"] = NodeRecord(run="r", node=f"n{n}", agent="x", last_seen=n)
    assert node_records.corrections(replace(gang, nodes=nodes), {}) == {"earlier": None, "n0": None}
