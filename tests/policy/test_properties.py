"""Seeded, so that a failure here is the same on every machine."""

import json
import math
import re
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_agent.diagnosis.diagnose import diagnose
from elastic_agent.policy.model import RestartPolicy, as_written
from elastic_agent.workers import WorkerExit
from rendezvous.errors import UsageError
from rendezvous.records.agents import Report
from tests.support import outputs
from tests.support.seeded import seeded

CLEAN = Path(__file__).with_name("every_key.yaml").read_bytes()

words = st.sampled_from(["no", "010", "1:30", "~", "a: b", "#", "*x", "it's", "é", "😀", " "])
durations = st.floats(0, 1e7) | st.integers(0, 10**6) | st.just(math.inf)
conditions = st.one_of(
    st.fixed_dictionaries({"exit_codes": st.lists(st.integers(1, 255), min_size=1, max_size=3)}),
    st.fixed_dictionaries({"signals": st.integers(1, 64), "stderr": words.map(re.escape)}),
)
rules = st.fixed_dictionaries(
    {"when": conditions, "action": st.sampled_from(["restart", "replace_node", "fail_job"])},
    optional={"name": words, "counts": st.booleans()},
)
policies = st.builds(
    RestartPolicy,
    max_restarts=st.none() | st.integers(0, 10**6),
    reset_after=durations,
    rules=st.lists(rules, max_size=3),
    timeouts=st.fixed_dictionaries(
        {}, optional={"join": st.floats(1, 99), "stop_grace": durations}
    ),
    notify=st.lists(words, max_size=3).map(lambda arguments: ["run", *arguments]),
)


@settings(seeded, max_examples=60)
@given(
    policies,
    st.sampled_from([json.dumps, yaml.safe_dump]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_policy_reads_back_as_itself(save, policy, dump, encoding, newline):
    text = dump(as_written(policy)).replace("\n", newline)
    assert RestartPolicy.load(save(text.encode(encoding))) == policy


scraps = st.binary(max_size=3) | st.sampled_from(
    [bytes([c]) for c in b"\t\n \"'[]{}:-,&*!|>?%\\"] + [b"<<: ", b"---\n", b'"\\U99999999"', b""]
)


@settings(seeded, max_examples=250)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 9), scraps), max_size=3))
def test_a_damaged_file_loads_or_is_refused_with_a_line(save, edits):
    data = CLEAN
    for start, length, scrap in edits:
        data = data[:start] + scrap + data[start + length :]
    path = save(data)
    try:
        RestartPolicy.load(path)
    except UsageError as error:
        assert re.match(rf"{re.escape(str(path))}:[1-9][0-9]*: \S", str(error))


LINES = sorted(
    {
        *(outputs.chained("A: a", "B: b") + outputs.ECC + outputs.WATCHDOG_TIMEOUT).splitlines(),
        "[rank1]: Traceback (most recent call last):",
        "Original Traceback (most recent call last):",
        "Exception ignored in: <function f>",
        "x" * 5000,
        "RuntimeError: \x1b]0;title\x07\ud800" + "é" * 3000,
    }
)
output = st.lists(st.sampled_from(LINES) | st.text(max_size=5), max_size=12).map("\n".join)


@settings(seeded, max_examples=300)
@given(output, output, st.just("") | output, st.sampled_from([1, 42]))
def test_any_output_gives_a_small_fault_that_can_be_stored(stderr, stdout, recorded, exit_code):
    worker = WorkerExit(0, 0, exit_code=exit_code, stderr=stderr, stdout=stdout, recorded=recorded)
    policy = RestartPolicy(rules={"when": {"stderr": "é+$"}, "action": "restart"})
    fault = diagnose(worker, (), policy, agent="a", node="n", seat=0)
    assert fault.error.isprintable() and fault.detail.replace("\n", "").isprintable()
    assert len(fault.error.encode()) <= 240 and len(fault.detail.encode()) <= 4096
    assert Report.decode("key", Report(run="r", fault=fault).encode()).fault == fault
