import math

import pytest

from elastic_agent.diagnosis.diagnose import diagnose
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.policy.rules import ConfiguredPolicy
from elastic_agent.workers import WorkerExit
from rendezvous.core.gang import Limits, RestartDecision
from rendezvous.records.faults import Fault
from rendezvous.records.job import RestartCounters


def fault(kind="crash", **facts) -> Fault:
    return Fault(kind=kind, agent="a", node="gpu-1", seat=0, **facts)


def configured(**keys) -> ConfiguredPolicy:
    return ConfiguredPolicy(RestartPolicy(**keys))


def decisions(
    configured: ConfiguredPolicy, *causes: Fault, lasted: float = 1.0
) -> list[RestartDecision]:
    """The rulings on rounds that end, one after another, in these causes."""
    results, counters = [], RestartCounters()
    for cause in causes:
        results.append(configured.decide_restart(cause, counters, lasted))
        counters = results[-1].counters
    return results


def restarts(configured: ConfiguredPolicy, *causes: Fault, lasted: float = 1.0) -> list[bool]:
    return [decision.restart for decision in decisions(configured, *causes, lasted=lasted)]


CRASH = fault(exit_code=1)
PREEMPTED = fault("preempted", signal=15)
TYPO = fault(exit_code=1, user_code=True, error="NameError: name 'x' is not defined")
BAD_KEY = TYPO.replace(error="KeyError: 'lr'")


def test_the_budget_runs_out():
    assert [r.sentence for r in decisions(configured(max_restarts=2), CRASH, CRASH, CRASH)] == [
        "Restart 1 of 2",
        "Restart 2 of 2",
        "No restart: the budget of 2 restarts is spent. "
        "To allow more, raise --max-restarts or the policy's max_restarts",
    ]


def test_an_unlimited_budget_does_not():
    assert all(restarts(configured(max_restarts="unlimited"), *[CRASH] * 50))


@pytest.mark.parametrize("kind", ["crash", "hang", "node_lost", "hardware", "preempted"])
def test_only_a_preemption_is_free_by_default(kind):
    assert restarts(configured(max_restarts=0), fault(kind)) == [kind == "preempted"]


def test_a_rule_that_does_not_count_restarts_with_the_budget_spent():
    free = {"name": "flaky", "when": {"exit_codes": 75}, "action": "restart", "counts": False}
    _, decision = decisions(configured(max_restarts=1, rules=free), CRASH, fault(exit_code=75))
    assert (decision.restart, decision.rule, decision.counters.budget_used) == (True, "flaky", 1)
    assert decision.sentence == "Restart, not counted, by rule 'flaky'"


def test_the_first_rule_that_matches_decides():
    rules = [
        {"when": {"exit_codes": 3}, "action": "restart"},
        {"when": {"exit_codes": [3, 42]}, "action": "fail_job"},
    ]
    first, second = decisions(configured(rules=rules), fault(exit_code=3), fault(exit_code=42))
    assert (first.restart, first.sentence) == (True, "Restart 1 of 5, by rule 1")
    assert (second.restart, second.rule) == (False, "rule 2")
    assert second.sentence == "No restart: rule 2 says fail_job"


@pytest.mark.parametrize(
    ("when", "cause", "matches"),
    [
        ({"exit_codes": 137}, fault(signal=9), True),
        ({"signals": "KILL"}, fault(exit_code=137), True),
        ({"signals": "SEGV", "exit_codes": 139}, fault(signal=11), True),
        ({"signals": "KILL"}, fault(exit_code=9), False),
        ({"exit_codes": 9}, fault(signal=9), False),
        ({"exit_codes": 1}, fault("node_lost"), False),
        ({"signals": "TERM"}, PREEMPTED, False),
        ({"exit_codes": 143}, PREEMPTED, False),
        ({"signals": "TERM", "cause": "preempted"}, PREEMPTED, True),
        ({"signals": "USR1", "cause": "preempted"}, PREEMPTED, False),
        ({"cause": ["hang", "crash"], "exit_codes": 1}, CRASH, True),
        ({"cause": "hang", "exit_codes": 1}, CRASH, False),
        ({"stderr": "nan", "exit_codes": 1}, CRASH, False),
    ],
)
def test_every_condition_of_a_rule_must_hold(when, cause, matches):
    assert restarts(configured(rules={"when": when, "action": "fail_job"}), cause) == [not matches]


def test_a_long_round_refills_the_budget():
    policy = configured(max_restarts=1, reset_after="10m")
    assert restarts(policy, CRASH, TYPO, BAD_KEY, CRASH, lasted=600) == [True] * 4
    assert restarts(policy, CRASH, CRASH, lasted=599) == [True, False]


def test_but_not_if_it_ends_in_the_same_user_code_error():
    assert restarts(configured(max_restarts=1), TYPO, TYPO, lasted=1e6) == [True, False]


def test_the_same_error_in_a_row_fails_early():
    causes = (TYPO, BAD_KEY, CRASH, CRASH, BAD_KEY, BAD_KEY)
    *earlier, last = decisions(configured(max_restarts=99, max_repeats=2), *causes)
    assert all(decision.restart for decision in earlier)
    assert not last.restart
    assert "ended 2 rounds in a row. Fix the script, or raise max_repeats" in last.sentence


def test_an_error_is_the_same_whatever_numbers_it_gives():
    sizes = ("20.00 MiB at 0x7f1a", "1.5 GiB at 0x55bc")
    causes = (TYPO.replace(error=f"CUDA out of memory. Tried to allocate {size}") for size in sizes)
    assert restarts(configured(max_repeats=2), *causes) == [True, False]


def test_backoff_starts_at_the_second_restart_and_doubles_up_to_five_minutes():
    results = decisions(configured(max_restarts=None, backoff="1m"), *[CRASH] * 2000)
    assert [decision.pause for decision in results[:6]] == [0, 60, 120, 240, 300, 300]
    assert results[-1].pause == 300
    assert results[1].sentence == "Restart 2 (no limit), after a pause of 1 min"


def test_backoff_spares_preemptions_and_ends_with_a_long_round():
    policy = configured(backoff=1, reset_after=60)
    assert [r.pause for r in decisions(policy, CRASH, PREEMPTED, CRASH)] == [0, 0, 1]
    assert [r.pause for r in decisions(policy, CRASH, CRASH, lasted=60)] == [0, 0]


def test_backoff_also_slows_a_loop_of_restarts_that_do_not_count():
    free = {"when": {"cause": "crash"}, "action": "restart", "counts": False}
    assert [r.pause for r in decisions(configured(backoff=1, rules=free), *[CRASH] * 3)] == [
        0,
        1,
        2,
    ]


def test_a_fatal_fault_fails_the_job():
    assert restarts(configured(), CRASH.replace(fatal=True)) == [False]


@pytest.mark.parametrize(
    ("action", "cause", "excluded"),
    [
        (None, fault("hardware"), True),
        (None, CRASH, False),
        (None, TYPO, False),
        (None, fault("node_lost"), False),
        (None, fault("hardware", widespread=True), True),
        ("restart", fault("hardware"), False),
        ("fail_job", fault("hardware"), False),
        ("replace_node", TYPO, True),
        ("replace_node", fault("hang"), True),
        ("replace_node", fault("hang", victim=True, timed_out=True), False),
        ("replace_node", CRASH.replace(widespread=True), False),
    ],
)
def test_which_nodes_are_excluded(action, cause, excluded):
    rules = [{"when": {"cause": cause.kind}, "action": action}] if action else []
    assert configured(rules=rules).excludes(cause) is excluded


def test_the_protocol_gets_its_limits_from_the_policy():
    timeouts = {"join": 99, "node_lost": 3, "stop_grace": 5, "crash_grace": 7, "health_check": 100}
    keys = {"timeouts": timeouts, "success": "rank0", "placement": {"reuse_after": 8}}
    keys |= {"backoff": 0, "stragglers": {"action": "replace", "ratio": 2}}
    assert configured(**keys, health_check="check").limits == Limits(
        node_lost=3,
        join=99,
        reuse_after=8,
        stop=257,
        health_check=100,
        slow_ratio=2,
        replaces_stragglers=True,
        rank0_is_enough=True,
    )
    assert (configured(**keys).limits.stop, configured(**keys).limits.health_check) == (157, 0)


@pytest.mark.parametrize(("action", "max_skips"), [("skip", 4), ("fail", None), ("ignore", None)])
def test_only_the_action_skip_allows_skips(action, max_skips):
    assert configured(bad_steps={"action": action, "max_skips": 4}).limits.max_skips == max_skips


@pytest.mark.parametrize(
    ("keys", "gets_a_trial"),
    [
        ({}, True),
        ({"max_repeats": 3}, True),
        ({"max_repeats": 2}, False),
        ({"max_restarts": 0}, False),
        ({"bad_steps": {"action": "ignore"}}, False),
        ({"rules": [{"when": {"exit_codes": [1]}, "action": "restart"}]}, False),
    ],
)
def test_an_error_that_comes_again_gets_a_trial_unless_the_policy_forbids_it(keys, gets_a_trial):
    error, counters = TYPO.replace(mistake=True), RestartCounters(repeats=1)
    assert configured(**keys).may_try_again(error, counters) is gets_a_trial


@pytest.mark.parametrize(("reuse_after", "join"), [(30, 1800), (math.inf, 1800), (3600, 5400)])
def test_the_automatic_join_timeout_outlasts_the_wait_for_another_node(reuse_after, join):
    assert configured(placement={"reuse_after": reuse_after}).limits.join == join


@pytest.mark.parametrize(
    ("keys", "cause", "has_trained", "rounds"),
    [
        ({}, TYPO.replace(mistake=True), False, 2),
        ({}, TYPO.replace(mistake=True), True, 6),
        ({}, TYPO, False, 6),
        ({"max_restarts": 5}, TYPO.replace(mistake=True), False, 6),
        ({"max_repeats": "never"}, TYPO.replace(mistake=True), False, 6),
        ({"max_repeats": 3}, TYPO.replace(mistake=True), False, 3),
        (
            {"rules": [{"when": {"exit_codes": 1}, "action": "restart"}]},
            TYPO.replace(mistake=True),
            False,
            6,
        ),
    ],
)
def test_a_mistake_before_any_training_is_tried_twice_unless_the_user_has_said(
    keys, cause, has_trained, rounds
):
    counters, went_on = RestartCounters(), []
    for _ in range(rounds):
        decision = configured(**keys).decide_restart(cause, counters, 1.0, has_trained=has_trained)
        counters, went_on = decision.counters, [*went_on, decision.restart]
    assert went_on == [True] * (rounds - 1) + [False]


def launch_failing_with(stderr, *, worked=0.0, has_trained=False, **keys):
    """The pauses of a job whose every round ends in this output, until the job fails."""
    policy, counters, pauses = RestartPolicy(**keys), RestartCounters(), []
    worker = WorkerExit(0, 0, exit_code=1, stderr=stderr)
    cause = diagnose(worker, (), policy, agent="a", node="gpu-1", seat=0)
    while True:
        decision = ConfiguredPolicy(policy).decide_restart(
            cause, counters, 1, worked=worked, has_trained=has_trained
        )
        if not decision.restart:
            return pauses
        counters, pauses = decision.counters, [*pauses, decision.pause]


def raised(error, source="load()"):
    return f'Traceback (most recent call last):\n  File "t.py", line 1\n    {source}\n{error}\n'


STALE = raised("OSError: [Errno 116] Stale file handle: '/shared/data'")
OUTAGE_PAUSES = [0, 10, 30, 90, 270]


@pytest.mark.parametrize(
    "stderr",
    [
        STALE,
        raised("OSError: [Errno 107] Transport endpoint is not connected"),
        raised("OSError: [Errno 5] the mount is away"),
        raised("ConnectionRefusedError: [Errno 111] Connection refused"),
        raised("TimeoutError"),
        raised("requests.exceptions.ConnectionError: Max retries exceeded"),
        raised("urllib.error.URLError: <urlopen error Temporary failure in name resolution>"),
        raised("httpx.HTTPStatusError: Server error '503 Service Unavailable'"),
        raised("SafetensorError: I/O error: Input/output error (os error 5)"),
        raised("OSError: [Errno 113] No route to host")
        + "\nThe above exception was the direct cause of the following exception:\n\n"
        + raised("RuntimeError: cannot load the dataset"),
        "python: can't open file '/shared/t.py': [Errno 107] Transport endpoint is not connected\n",
        "cat: /shared/config: Stale file handle\n",
    ],
)
def test_the_budget_outlasts_an_outage_at_the_launch(stderr):
    assert launch_failing_with(stderr) == OUTAGE_PAUSES


def test_an_outage_gets_pauses_if_the_script_does_some_work_before_it_fails():
    assert launch_failing_with(STALE, worked=5, has_trained=True) == OUTAGE_PAUSES
    assert launch_failing_with(STALE, worked=600, has_trained=True) == [0] * 5


def test_a_fabric_manager_that_has_yet_to_start_on_all_nodes_is_an_outage():
    cause = fault(exit_code=1, widespread=True, error="CUDA error: system not yet initialized")
    assert [decision.pause for decision in decisions(configured(), *[cause] * 5)] == OUTAGE_PAUSES


def test_a_missing_file_gets_short_pauses():
    missing = raised("FileNotFoundError: [Errno 2] No such file or directory: '/mnt/data'")
    assert launch_failing_with(missing) == [0, 3, 6, 12, 24]


def test_a_mistake_gets_no_pause():
    typo = raised("NameError: name 'modle' is not defined", "modle.retry('Connection refused')")
    assert launch_failing_with(typo) == [0]
    assert launch_failing_with(typo, has_trained=True) == [0] * 5


def test_a_backoff_in_the_policy_applies_to_an_outage_too():
    assert launch_failing_with(STALE, backoff=0) == [0] * 5


def test_another_fault_ends_an_outage_and_a_preemption_does_not():
    away = fault(exit_code=1, error="OSError: [Errno 116] Stale file handle")
    causes = (away, PREEMPTED, away, CRASH, away)
    assert [decision.pause for decision in decisions(configured(), *causes)] == [0, 0, 10, 0, 0]
