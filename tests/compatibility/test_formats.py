"""What a release has stored opens, whole, in every later one. Never change what is in `stored`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from elastic_agent import JobClient
from elastic_agent.workers.warm.recipe import SharedRecipe
from rendezvous import records
from rendezvous.store import Put
from tests.state.test_disk import count_to
from tests.support.etcd import keys_of, write

STORED = Path(__file__).with_name("stored")
JOB = json.loads((STORED / "job-1.json").read_text())
KINDS = {
    "job": records.Job,
    "arbiter": records.Election,
    "members": records.Presence,
    "seats": records.Seat,
    "claims": records.Claim,
    "reports": records.Report,
    "excluded": records.Exclusion,
    "events": records.Event,
    "pulses": records.RoundProgress,
    "requests": records.Request,
    "recipes": SharedRecipe,
    "progress": records.WaitReason,
    "delivered": records.Delivered,
    "recent": records.Recent,
}


def is_within(part, whole):
    if isinstance(part, dict):
        return all(key in whole and is_within(value, whole[key]) for key, value in part.items())
    return part == whole


@pytest.mark.parametrize("key", JOB)
def test_no_field_of_a_record_is_lost(key):
    record = KINDS[key.partition("/")[0]].decode(key, json.dumps(JOB[key]).encode())
    assert is_within(JOB[key], json.loads(record.encode()))


def test_a_stored_job_is_shown_and_resumed(cluster):
    root = keys_of(cluster).root
    lasting = (key for key in JOB if not key.startswith(("arbiter", "members", "claims")))
    write(cluster, *(Put(root + key, json.dumps(JOB[key]).encode()) for key in lasting))
    history = JobClient(cluster.endpoint, cluster.job_id).history()
    assert (history["phase"], history["faults_by_node"]) == ("abandoned", {"b": {"hardware": 1}})

    cluster.conf = "submission=stored"
    assert cluster.start("b").wait() == 200
    cluster.start("a"), cluster.start("c")
    assert cluster.nodes(3) == ["a", "c"]
    assert cluster.status()["budget_used"] == 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote it")
def test_a_stored_checkpoint_is_resumed(tmp_path):
    shutil.copytree(STORED / "checkpoint-1", tmp_path / "ckpt")
    assert count_to(5, tmp_path / "ckpt") == (2, count_to(5, None)[1])
