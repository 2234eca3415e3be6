import json
import math
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from elastic_agent.policy.model import RestartPolicy, overridden, summary
from rendezvous.errors import UsageError


def test_arguments_take_the_forms_of_the_file():
    policy = RestartPolicy(
        maxRestarts="unlimited",
        rules={"when": {"signals": [signal.SIGSEGV, "kill"]}, "action": "FailJob"},
        timeouts={"node_lost": "5s", "stop_grace": "never", "join": timedelta(minutes=2)},
        notify=Path("/bin/page"),
    )
    assert policy.max_restarts is None
    assert (policy.rules[0].when.signals, policy.rules[0].action) == ((9, 11), "fail_job")
    timeouts = policy.timeouts
    assert (timeouts.node_lost, timeouts.stop_grace, timeouts.join) == (5, math.inf, 120)
    assert policy.notify == ("/bin/page",)


@pytest.mark.parametrize(
    "keys",
    [
        {"max_restart": 3},
        {"max_restarts": True},
        {"max_restarts": 1, "maxRestarts": 2},
        {"backoff": math.nan},
        {"backoff": -1},
        {"health_check": False},
    ],
    ids=str,
)
def test_a_wrong_argument_raises_value_error(keys):
    with pytest.raises(ValueError, match=r"max_restarts|backoff|health_check|given twice"):
        RestartPolicy(**keys)


def test_a_policy_cannot_be_changed():
    with pytest.raises(ValueError, match="frozen"):
        RestartPolicy().timeouts.node_lost = 1


def test_one_string_is_one_program_even_with_a_space_in_its_path(tmp_path):
    program = tmp_path / "my check"
    program.touch()
    assert RestartPolicy(health_check=str(program)).health_check == (str(program),)


@pytest.mark.parametrize(
    "timeouts", [{"node_lost": "2s"}, {"stop_grace": 0}, {"crash_grace": "5m"}, {"join": "5s"}]
)
def test_a_default_never_contradicts_what_was_written(timeouts):
    policy = RestartPolicy(timeouts=timeouts)
    assert policy.placement.reuse_after < (policy.timeouts.join or math.inf)


def test_flags_beat_the_file_and_leave_the_rest():
    written = RestartPolicy(max_restarts=9, backoff=4, timeouts={"health_check": 7, "join": 99})
    assert overridden(
        written, max_restarts=0, shutdown_timeout=0, join=600, node_lost=15
    ) == RestartPolicy(
        max_restarts=0,
        backoff=4,
        timeouts={
            "health_check": 7,
            "join": 600,
            "node_lost": 15,
            "stop_grace": 0,
            "crash_grace": 0,
        },
    )


def test_no_flags_change_nothing():
    policy = RestartPolicy.load(Path(__file__).with_name("every_key.yaml"))
    assert overridden(policy) == policy


def test_a_join_flag_shortens_reuse_after_and_lets_an_adapted_default_grow_back():
    assert (
        overridden(RestartPolicy(placement={"reuse_after": 60}), join=8).placement.reuse_after == 4
    )
    assert overridden(RestartPolicy(timeouts={"join": 5}), join=600).placement.reuse_after == 30


def test_a_bad_flag_is_a_usage_error():
    with pytest.raises(UsageError, match=r"flag .* max_restarts: expected a whole number"):
        overridden(RestartPolicy(), max_restarts=-1)


def test_equal_policies_have_equal_summaries_however_they_were_spelled():
    one = RestartPolicy(
        reset_after="90m", rules={"when": {"exitCodes": [3, 2]}, "action": "RESTART"}
    )
    other = RestartPolicy(
        reset_after=5400,
        max_restarts=5,
        rules=[{"when": {"exit_codes": [2, 3, 3]}, "action": "restart", "counts": "yes"}],
    )
    assert summary(one) == summary(other)
    assert summary(one)["reset_after"] == "1h30m"
    assert summary(one)["rule 1"] == "{when: {exit_codes: [2, 3]}, action: restart, counts: true}"


def test_a_summary_tells_commands_apart_without_their_arguments():
    one, other = (summary(RestartPolicy(notify=["/bin/curl", key])) for key in ("s3cret", "other"))
    assert one["notify"] != other["notify"]
    assert "curl" in one["notify"]
    assert "s3cret" not in json.dumps(one)


@pytest.mark.parametrize("changed", [0, 99])
def test_a_summary_is_small_yet_misses_no_difference(changed):
    rules = [{"when": {"stderr": "x" * 500}, "action": "restart"} for _ in range(100)]
    before = summary(RestartPolicy(rules=rules))
    rules[changed]["counts"] = False
    assert summary(RestartPolicy(rules=rules)) != before
    assert len(json.dumps(before)) < 4096


def test_an_agent_with_no_policy_file_imports_no_parser():
    script = (
        "import sys, elastic_agent.cli.main, elastic_agent.diagnosis.diagnose\n"
        "from elastic_agent.policy import model, rules\n"
        "rules.ConfiguredPolicy(model.overridden(model.RestartPolicy()))\n"
        "print(*{'yaml', 'regex', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.parametrize(("written", "used"), [("1ms", 1), ("0.99s", 1), ("1s", 1), ("1.5s", 1.5)])
def test_a_node_lost_that_cannot_work_is_raised_with_one_warning(caplog, written, used):
    policy = overridden(RestartPolicy(timeouts={"node_lost": written}), max_restarts=1)
    assert policy.timeouts.node_lost == used
    assert caplog.text.count("the least that can work") == (written in ("1ms", "0.99s"))
