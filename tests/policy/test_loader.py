import json
import math
import re
from pathlib import Path

import pytest
import yaml

from elastic_agent.policy.model import RestartPolicy
from rendezvous.errors import UsageError

EVERY_KEY = Path(__file__).with_name("every_key.yaml")
CLEAN = EVERY_KEY.read_text("utf-8")
DATA = yaml.safe_load(CLEAN)


def camel_case(text: str) -> str:
    return re.sub(r"(?<=[a-z])_([a-z])", lambda match: match[1].upper(), text)


def rule(when: str, rest: str = "action: restart") -> str:
    return f"rules:\n  - when:\n      {when}\n    {rest}\n"


def test_every_key_is_read():
    assert RestartPolicy.load(EVERY_KEY).model_dump() == {
        "version": 1,
        "max_restarts": 1200,
        "reset_after": 5400,
        "max_repeats": 3,
        "max_requeues": 7,
        "backoff": 2.5,
        "stragglers": {"action": "replace", "ratio": 1.25, "window": 90},
        "bad_steps": {"action": "skip", "max_skips": 4},
        "success": "rank0",
        "rules": (
            {
                "name": "bad config",
                "when": {"exit_codes": (2, 64)},
                "action": "fail_job",
                "counts": True,
            },
            {
                "name": "défaut matériel",
                "when": {
                    "signals": (7, 11),
                    "stderr": r"mlx5_\d+: link down",
                    "cause": ("crash", "node_lost"),
                },
                "action": "replace_node",
                "counts": False,
            },
        ),
        "timeouts": {
            "join": 600,
            "node_lost": 5,
            "hang": math.inf,
            "stop_grace": 90,
            "crash_grace": 0.5,
            "health_check": 120,
        },
        "placement": {
            "provider": "command",
            "command": ("get-node",),
            "reuse_after": 60,
            "share_exclusions": True,
        },
        "health_check": ("/opt/check", "--level", "3"),
        "notify": ("/opt/notify", "--channel", "training alerts"),
        "warm_start": False,
    }


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "document markers": f"%YAML 1.2\n---\n{CLEAN}...\n",
    "indented": re.sub("(?m)^", "    ", CLEAN),
    "no-break space in a comment": f"# a\xa0b\n{CLEAN}",
    "tabs on blank lines, with crlf": CLEAN.replace("\n", "\r\n\t\r\n"),
    "tabs that do not indent": CLEAN.replace("\n", "\t# why\n\t\n").replace("join: ", "join:\t"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "wide letters": CLEAN.replace("never", "\uff4e\uff45\uff56\uff45\uff52"),
    "json": json.dumps(DATA, separators=(",", ":")),
    "json with tabs": json.dumps(DATA, indent="\t"),
    "json with tabs, as Windows saves it": json.dumps(DATA, indent="\t")
    .replace("\n", "\r\n")
    .encode("utf-16"),
    "camel case": camel_case(CLEAN),
    "dashes": re.sub("(?<=[a-z])_(?=[a-z])", "-", CLEAN),
    "upper case": re.sub(
        r"rank0|never|spares|fail_job|crash\b|false|1h30m", lambda m: m[0].upper(), CLEAN
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_means_the_same_however_it_was_saved(save, how):
    assert RestartPolicy.load(save(SAVED[how])) == RestartPolicy.load(EVERY_KEY)


@pytest.mark.parametrize(
    "text", ["", "# nothing\n", "---\n", "{}", "null", "rules:\ntimeouts:\nnotify: ~\n"]
)
def test_an_empty_section_gives_the_defaults_and_an_empty_file_a_warning_too(save, caplog, text):
    assert RestartPolicy.load(path := save(text)) == RestartPolicy()
    assert (f"{path} is empty" in caplog.text) == ("rules" not in text)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("90", 90),
        ("'90'", 90),
        ("1.5m", 90),
        ("1m 30s", 90),
        ("90 seconds", 90),
        ("1h0m0s", 3600),
        ("1_000", 1000),
        ("1e3", 1000),
        ("250ms", 0.25),
        ("2d", 172800),
        ("Never", math.inf),
    ],
)
def test_durations(save, written, seconds):
    assert RestartPolicy.load(save(f"reset_after: {written}")).reset_after == seconds


@pytest.mark.parametrize("written", ["SIGSEGV", "SEGV", "sigsegv", "11", "'11'", "[segv, 11]"])
def test_signals(save, written):
    assert RestartPolicy.load(save(rule(f"signals: {written}"))).rules[0].when.signals == (11,)


def test_text_stays_as_it_was_typed(save):
    text = "notify: [run, no, 010, 1:30, 1.10, null, 2024-01-01]\n" + rule(
        "stderr: 010", "action: restart\n    name: no"
    )
    policy = RestartPolicy.load(save(text))
    assert policy.notify == ("run", "no", "010", "1:30", "1.10", "null", "2024-01-01")
    assert (policy.rules[0].name, policy.rules[0].when.stderr) == ("no", "010")


def test_a_block_scalar_pattern_does_not_need_a_line_break_to_match(save):
    policy = RestartPolicy.load(save(rule("stderr: |\n        out of memory")))
    assert policy.rules[0].when.stderr == "out of memory"


def test_anchors_and_merges(save):
    text = """
    x-free: &free {action: restart, counts: false}
    rules:
      - {<<: *free, when: {exit_codes: &codes [3, 4]}}
      - {Counts: true, <<: [*free, {action: fail_job}], when: {exit_codes: *codes}}
    """
    rules = RestartPolicy.load(save(text)).rules
    assert [(r.action, r.counts, r.when.exit_codes) for r in rules] == [
        ("restart", False, (3, 4)),
        ("restart", True, (3, 4)),
    ]


ALIAS_BOMB = "x-0: &a0 [x, x]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 30)}]\n" for n in range(1, 30)
)


def alias_chain(opening, closing):
    """No line is too deep, and the whole is small."""
    links = (f"x-{n}: &a{n} {opening * 19}*a{n - 1}{closing * 19}" for n in range(1, 40))
    return "\n".join(["x-0: &a0 x", *links])


MISTAKES = [
    ("\nmax_restart: 3", 2, "unknown key 'max_restart'. Did you mean 'max_restarts'?"),
    ("timeouts:\n  colour: red", 2, "The keys here are join, node_lost"),
    ("timeouts:\nnode_lost: 5s", 2, "It belongs under 'timeouts'"),
    ("backoff: 1\n\nbackoff: 2", 3, "'backoff' is repeated, from line 1. Keep one."),
    ("max_restarts: 1\nmaxRestarts: 2", 2, "is repeated"),
    ("timeouts:\n\tjoin: 5s", 2, "indented with a tab. Use spaces."),
    ("timeouts:\n  join: 5s\n  \tnode_lost: 5s", 3, "indented with a tab"),
    ("version: 2", 1, "upgrade torchrun-resilient"),
    ("max_restarts: no", 1, "expected a whole number from 0 up, or unlimited, but found 'no'"),
    ("max_restarts: -1", 1, "or unlimited"),
    ("max_restarts: 2.5", 1, "whole number"),
    ("max_restarts:", 1, "found nothing"),
    ("max_restarts: [3]", 1, "found a list"),
    ("max_restarts: 010", 1, "without the leading zero"),
    ("max_restarts:3", 1, "expected 'key: value' lines"),
    ("max_repeats: 0", 1, "from 1 up, or never"),
    ("reset_after: 1:30", 1, "Write it like 1m30s or 1h30m"),
    ("reset_after: 1h30", 1, "expected a duration"),
    ("reset_after: 1,5h", 1, "expected a duration"),
    ("reset_after: 5m5m", 1, "expected a duration"),
    ("reset_after: off", 1, "expected a duration"),
    ("reset_after: 1e99", 1, "write never"),
    ("backoff: never", 1, "would never restart"),
    ("success: rank1", 1, "one of all, rank0"),
    ("warm_start: maybe", 1, "true or false"),
    ("timeouts: 5s", 1, "The keys are join"),
    ("timeouts:\n  join: 0", 2, "above 0s"),
    ("timeouts:\n  node_lost: never", 2, "stall the job for ever"),
    ("timeouts:\n  hang: 0", 2, "nothing can be done in no time"),
    ("timeouts: {join: 10s}\nplacement:\n  reuseAfter: 1m", 3, "shorter than timeouts.join"),
    ("placement:\n  provider: Command", 2, "there is no command"),
    ("placement:\n  provider: spares\n  command: [get-node]", 3, "runs no command"),
    ("health_check: nvidia-smi -L", 1, "Write a list: ['nvidia-smi', '-L']"),
    ("health_check: a | b", 1, "[sh, -c,"),
    ("health_check: false", 1, "For no command, write []"),
    ("notify:\n  - curl\n  - Accept: text", 3, "Put it in single quotes"),
    ('notify: ["a\\0b"]', 1, "not text"),
    (rule("exit_codes:\n        - 1\n        - 0"), 5, "exit code 0 is success"),
    (rule("exit_codes: 256"), 3, "from 1 to 255"),
    (rule("exit_codes: -9"), 3, "Write 'signals: [9]'"),
    (rule("exit_codes: []"), 3, "matches nothing"),
    (rule("signals: SIGSEV"), 3, "Did you mean 'SIGSEGV'?"),
    (rule("signals: 137"), 3, "the exit code for signal 9"),
    (rule("cause: preemted"), 3, "Did you mean 'preempted'?"),
    (rule("stderr: '(oops'"), 3, "is not a regular expression"),
    (rule("stderr: '((a{999}){999}){999}'"), 3, "too large"),
    (rule("stderr:"), 3, "would match anything"),
    (rule('stderr: "\\d+"'), 3, "Use single quotes"),
    (rule('stderr: "\\bnan"'), 3, "is a backspace"),
    (rule("stderr: [Ee]rror"), 3, "single quotes"),
    (rule("stderr: CUDA error: unknown"), 3, "Quote a value"),
    (rule("stderr: \u2018nan\u2019"), 3, "typographic quotes"),
    (rule("{}"), 2, "there is no condition"),
    (rule("{exit_codes: 1, signals: KILL}"), 2, "write two rules"),
    (rule("{exit_codes: 1, cause: node_lost}"), 2, "never hold"),
    (rule("cause: hang", "name: x"), 2, "this rule has no 'action'"),
    (rule("cause: hang", "action: RecreateAl"), 4, "Did you mean 'recreate_all'"),
    ("rules:\n  action: restart\n  when:\n    cause: x", 4, "expected one of crash"),
    ("rules:\n" + "- {when: {cause: hang}, action: restart}\n" * 101, 1, "more than 100 rules"),
    ("- max_restarts: 3", 1, "found a list"),
    ("backoff: 1\n---\nbackoff: 2", 2, "a second document"),
    ("backoff: 1\n---\n", 2, "Remove the '---'"),
    ("notify: [a, b\nbackoff: 1\n\n", 2, "close the bracket on line 1"),
    ("notify: 'a\nbackoff: 1\n", 1, "Close the quote"),
    ("backoff: {{ pause }}", 1, "template left unfilled"),
    ("notify: !!python/object/apply:os.getcwd []", 1, "as a tag"),
    ("rules: &all [*all]", 1, "alias inside its own anchor"),
    ("\nrules: *all", 2, "Define its anchor above it"),
    ("x-a: &a 1\nx-b: &a 2", 2, "Rename one of the two"),
    ("notify: ! run", 1, "reads '!' as a tag"),
    ('\nnotify: "\\UFFFFFFFF"', 2, "a bad escape"),
    ('notify: ["\\ud800"]', 1, "has a character that is not text"),
    ("stragglers:\n  ratio: 1", 2, "a number above 1"),
    ("stragglers:\n  ratio: nan", 2, "a number above 1, such as 1.3"),
    ("stragglers:\n  window: never", 2, "'action: ignore'"),
    ("stragglers:\n  window: 5ms", 2, "Write 1s or more"),
    ("stragglers:\n  action: replce", 2, "Did you mean 'replace'"),
    ("window: 5m", 1, "under 'stragglers'"),
    ("bad_steps:\n  action: skp", 2, "Did you mean 'skip'"),
    ("bad_steps:\n  max_skip: 3", 2, "Did you mean 'max_skips'"),
    ("bad_steps:\n  max_skips: -1", 2, "from 0 up"),
    ("bad_steps:\n  max_skips: 2.5", 2, "from 0 up"),
    ("max_skips: 3", 1, "under 'bad_steps'"),
    ("<<: 3", 1, "merges mappings only"),
    (b"\nnotify: caf\xe9", 2, "Save the file as UTF-8"),
    (b"backoff: 1\n# caf\xe9", 2, "this is not valid UTF-8"),
    ("backoff: 1".encode("utf-16")[:-1], 1, "this is not valid UTF-16"),
    ("backoff: 1".encode("utf-16-be"), 1, "UTF-16 with a byte order mark"),
    ("backoff: 1".encode("utf-32"), 1, "U+0000 is not text"),
    ("# é\nbackoff: 1\n\x1a".encode("utf-16"), 3, "U+001A is not text. Remove it"),
    ("\ufeffbackoff: 1\n\ufeffversion: 1", 2, "a second byte order mark"),
    ("```yaml\nbackoff: 1\n```\n", 1, "a Markdown fence"),
    ("timeouts:\n\xa0\xa0health_check: 2m", 2, "U+00A0 is a no-break space"),
    ("backoff:\xa01", 1, "Replace it with a plain space"),
    (b"PK\x03\x04\x00", 1, "is not text"),
    ("rules: " + "[" * 5000, 1, "nested deeper"),
    ("rules: " + "[" * 30 + "]" * 30, 1, "Check the brackets"),
    ("notify:\n" + "- a\n" * 200_000, 19_999, "more than 20,000 values"),
    (ALIAS_BOMB, 4, "aliases expanded"),
    (alias_chain("[", "]"), 3, "aliases expanded, this is nested deeper"),
    (alias_chain("{a: ", "}"), 3, "Remove the aliases of aliases"),
    ("#" * 1_000_001, 1, "larger than 1 MB"),
]


@pytest.mark.parametrize(("text", "line", "advice"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_refused_with_its_line_and_the_fix(save, text, line, advice):
    path = save(text)
    with pytest.raises(UsageError) as refusal:
        RestartPolicy.load(path)
    assert str(refusal.value).startswith(f"{path}:{line}: ")
    assert advice in str(refusal.value)


def test_mistakes_in_several_values_are_listed_in_the_order_of_the_file(save):
    with pytest.raises(UsageError, match=r":1: warm_start.*\n.*:2: max_restarts"):
        RestartPolicy.load(save("warm_start: 7\nmax_restarts: x"))


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_a_path_that_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(UsageError, match=f"{re.escape(str(tmp_path))}.*cannot read"):
        RestartPolicy.load(tmp_path / name)
