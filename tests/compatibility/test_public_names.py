"""What a release has offered is still there, under the same name."""

import importlib
import inspect
import json
import subprocess
import sys

import pytest

import elastic_agent

ARGUMENTS = {
    "JobClient": "endpoint job_id conf",
    "ResilientAgent": "spec logs_specs start_method log_line_prefix_template restart_policy"
    " node_name",
    "SnapshotStorage": "checkpoint_dir save_every keep overhead",
    "State": "checkpoint_dir save_every keep overhead",
    "heartbeat": "",
    "prepare_trainer": "trainer overhead",
    "recoverable": "function checkpoint_dir save_every keep overhead",
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_public_name_takes_its_released_arguments_in_their_order(name):
    released = ARGUMENTS[name].split()
    assert (
        list(inspect.signature(getattr(elastic_agent, name)).parameters)[: len(released)]
        == released
    )


def test_the_module_that_prints_the_schema_is_at_its_released_path():
    schema = subprocess.check_output([sys.executable, "-m", "elastic_agent.policy.schema"])
    assert "max_restarts" in json.loads(schema)["properties"]


def test_a_lost_state_has_its_released_name_in_tracebacks():
    error = importlib.import_module("elastic_agent.runtime.state").StateLostError
    assert error.__module__ == "elastic_agent.runtime.state"
