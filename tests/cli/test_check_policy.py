import argparse
from pathlib import Path

import pytest

from elastic_agent.cli import check_policy
from elastic_agent.policy.model import RestartPolicy
from rendezvous.errors import UsageError
from tests.support import outputs

EVERY_KEY = Path(__file__).parents[1] / "policy" / "every_key.yaml"


@pytest.fixture
def check(capsys):
    def run(*arguments: object) -> str:
        parser = argparse.ArgumentParser()
        check_policy.configure(parser)
        assert check_policy.run(parser.parse_args(list(map(str, arguments)))) == 0
        return capsys.readouterr().out

    return run


def test_the_effective_policy_has_the_defaults_filled_in(check, save):
    printed = check(save("timeouts: {join: 10}"))
    assert "max_restarts: 5\n" in printed
    assert "  reuse_after: 5s\n" in printed


def test_what_is_printed_reads_back_as_the_same_policy(check, save):
    assert RestartPolicy.load(save(check(EVERY_KEY))) == RestartPolicy.load(EVERY_KEY)


def test_it_tells_which_rule_an_exit_code_matches(check):
    assert check(EVERY_KEY, "--exit-code", 64).splitlines() == [
        "failure: rank 0 on a node exited with code 64",
        "cause:   crash",
        "matches: rule 'bad config'",
        "action:  fail_job",
        "node:    not excluded",
        "outcome: No restart: rule 'bad config' says fail_job",
    ]


def test_a_signal_and_a_log_are_tried_together(check, tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"\xff\n" * 100_000 + b"mlx5_3: link down\n")
    assert "matches: no rule" in check(EVERY_KEY, "--signal", "segv")
    assert "matches: rule 'défaut" in check(EVERY_KEY, "--signal", "segv", "--stderr-file", log)


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        (outputs.ECC, "cause:   hardware"),
        (outputs.PEER_GONE, "crash (a victim;"),
        ("KeyError: 'lr'", "crash (a user-code error)"),
    ],
)
def test_a_log_is_classified(check, tmp_path, message, verdict):
    log = tmp_path / "log"
    log.write_text(outputs.traceback(message))
    assert verdict in check(EVERY_KEY, "--stderr-file", log)


@pytest.mark.parametrize(
    ("flag", "value"), [("--exit-code", 0), ("--signal", "NOPE"), ("--stderr-file", "missing.log")]
)
def test_a_bad_option_is_named(check, flag, value):
    with pytest.raises(UsageError, match=f"^{flag}: "):
        check(EVERY_KEY, flag, value)
