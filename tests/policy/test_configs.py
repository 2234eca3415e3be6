"""The policies and the reference page that ship with the project."""

import json
import re
from pathlib import Path

import pytest
import yaml

from elastic_agent.diagnosis.diagnose import diagnose
from elastic_agent.policy.model import RestartPolicy, as_written
from elastic_agent.policy.rules import ConfiguredPolicy
from elastic_agent.policy.schema import json_schema
from elastic_agent.workers import WorkerExit
from rendezvous.records.faults import Fault
from tests.support import outputs

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
REFERENCE = ROOT / "docs" / "reference" / "policy.md"


def test_default_yaml_spells_out_every_default():
    path = CONFIGS / "default.yaml"
    assert RestartPolicy.load(path) == RestartPolicy()
    assert yaml.safe_load(path.read_text()) == as_written(RestartPolicy())


@pytest.mark.parametrize(
    ("name", "error", "action", "counts"),
    [
        ("spot", None, "restart", False),
        ("spot", "KeyError: 'lr'", "restart", True),
        ("large-scale", outputs.ECC, "replace_node", False),
        ("large-scale", "OSError: [Errno 5] I/O error: '/scratch/a'", "replace_node", True),
        ("large-scale", "OSError: [Errno 5] I/O error: '/shared/a'", "restart", True),
        ("large-scale", "SyntaxError: invalid syntax", "fail_job", True),
        ("fail-fast", "KeyError: 'lr'", "fail_job", True),
        ("fail-fast", outputs.ECC, "replace_node", True),
        ("fail-fast", None, "restart", True),
    ],
)
def test_each_policy_does_what_its_comments_say(name, error, action, counts):
    policy = RestartPolicy.load(CONFIGS / f"{name}.yaml")
    where = {"agent": "a", "node": "n", "seat": 0}
    fault = Fault(kind="node_lost", **where)
    if error:
        worker = WorkerExit(0, 0, exit_code=1, stderr=outputs.traceback(error))
        fault = diagnose(worker, (), policy, **where)
    assert ConfiguredPolicy(policy).choose(fault)[:2] == (action, counts)


def test_the_json_schema_is_up_to_date():
    assert (CONFIGS / "policy.schema.json").read_text() == json_schema(), (
        "run: python -m elastic_agent.policy.schema > configs/policy.schema.json"
    )


def test_the_reference_has_every_key():
    schema = json.loads(json_schema())
    keys = {key for part in (schema, *schema["$defs"].values()) for key in part["properties"]}
    rows = re.findall(r"(?m)^\| `(?:(\w+)\.)?(\w+)` \|", REFERENCE.read_text())
    assert not keys - {name for section_and_key in rows for name in section_and_key}


def test_the_examples_in_the_reference_load(save):
    examples = re.findall(r"```yaml\n(.*?)```", REFERENCE.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert RestartPolicy.load(save(example)) != RestartPolicy()
