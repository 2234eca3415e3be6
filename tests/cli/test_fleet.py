"""Jobs that share an etcd: their exclusions, `resilient nodes` and `resilient forget`."""

import json
import time

import pytest

from elastic_agent import JobClient
from rendezvous.records.nodes import Exclusion, SharedExclusion
from rendezvous.store import Put
from tests.support.cluster import until
from tests.support.dashboard import records_of, store
from tests.support.etcd import settings_for

pytestmark = pytest.mark.usefixtures("own_etcd")

ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
SHARING = {"placement": {"share_exclusions": True}}


def without_id(cluster, *words):
    job_id, cluster.job_id = cluster.job_id, ""
    try:
        return cluster.resilient(*words)
    finally:
        cluster.job_id = job_id


def begin_another_job(cluster, job_id):
    cluster.job_id = job_id
    (cluster.folder / "journal").write_text("")
    (cluster.folder / "finish").unlink(missing_ok=True)


def fail_on_b(cluster, code, **policy):
    """With no budget, so that the job ends in the very write that excludes the node."""
    cluster.job_id = "first"
    cluster.policy(max_restarts=0, **policy)
    agents = cluster.start_in_order("a", "b")
    cluster.order(cluster.round(1)[1], code)
    assert [agent.wait() for agent in agents] == [1, 1]
    assert [one["node"] for one in cluster.status()["excluded"]] == ["b"]


def test_the_next_job_does_not_seat_a_node_with_bad_hardware_until_it_is_revived(cluster):
    fail_on_b(cluster, ECC, **SHARING)
    [listed] = json.loads(without_id(cluster, "nodes", "--json")[1])
    assert (listed["node"], listed["job"]) == ("b", "first")
    assert "uncorrectable ECC" in without_id(cluster, "nodes")[1]
    assert cluster.resilient("forget")[0] == 0

    begin_another_job(cluster, "second")
    first_to_come = cluster.start("b")
    assert first_to_come.wait() == 200
    [excluded] = cluster.status()["excluded"]
    assert "job first" in excluded["reason"] and "ECC" in excluded["reason"]
    cluster.start_in_order("a", "c")
    assert cluster.nodes(1) == ["a", "c"]

    assert without_id(cluster, "revive", "b") == (0, "node b may be used again, by any job.\n")
    assert not cluster.status()["excluded"]
    assert not JobClient(cluster.endpoint).nodes()
    cluster.start("b")
    until(lambda: cluster.status()["spares"], "a spare")
    cluster.finish()
    assert JobClient(cluster.endpoint).jobs() == ["second"]


def test_a_shared_exclusion_is_lifted_with_the_id_of_a_job_that_never_saw_the_node(cluster):
    shared = SharedExclusion(node="bad", reason="ECC", job="finder", time=0)
    own = Exclusion(node="bad", reason="ECC", is_shared=True)
    finder, damaged = (settings_for("", job).keys for job in ("finder", "damaged"))
    store(
        cluster.endpoint,
        records_of("finder", phase="failed"),
        records_of(cluster.job_id),
        [Put(finder.shared_exclusion("bad"), shared.encode()), Put(damaged.job, b"{")],
        [Put(keys.exclusion("bad"), own.encode()) for keys in (finder, damaged)],
    )
    client = JobClient(cluster.endpoint, "finder")
    assert (cluster.resilient("revive", "")[0], len(client.nodes())) == (2, 1)
    assert cluster.resilient("revive", "bad")[0] == 0
    assert (client.nodes(), client.status()["excluded"]) == ([], [])


def test_a_job_that_does_not_share_is_not_told(cluster):
    fail_on_b(cluster, ECC, **SHARING)
    begin_another_job(cluster, "second")
    cluster.policy()
    cluster.start_in_order("a", "b")
    assert cluster.nodes(1) == ["a", "b"]
    cluster.finish()


@pytest.mark.parametrize(
    ("code", "policy"),
    [
        (ECC, {}),
        (
            "os._exit(42)",
            SHARING | {"rules": [{"when": {"exit_codes": 42}, "action": "replace_node"}]},
        ),
    ],
    ids=["not asked for", "not hardware"],
)
def test_what_is_not_shared(cluster, code, policy):
    fail_on_b(cluster, code, **policy)
    assert without_id(cluster, "nodes", "--json") == (0, "[]\n")


def test_sharing_needs_an_etcd_in_common(cluster):
    cluster.policy(**SHARING)
    agent = cluster.torchrun("--agent", "resilient", *cluster.script)
    assert agent.wait() == 2
    agent.says("share_exclusions needs an external etcd")


def test_only_jobs_that_have_ended_are_forgotten(cluster):
    cluster.size, client = 1, JobClient(cluster.endpoint)
    for job_id in ("job", "job/2"):
        begin_another_job(cluster, job_id)
        cluster.finish(cluster.start("a"))
    begin_another_job(cluster, "job-live")
    cluster.start("a")
    cluster.round(1)
    code, output = cluster.resilient("forget")
    assert (code, "still has agents" in output) == (1, True)
    assert without_id(cluster, "forget", "--older-than", "1d") == (
        0,
        "no job ended that long ago.\n",
    )
    assert without_id(cluster, "forget", "job") == (0, "job job is forgotten.\n")
    assert client.jobs() == ["job-live", "job/2"]

    ended = JobClient(cluster.endpoint, "job/2").history()["events"][-1]["time"]
    assert not client.forget_older_than(time.time() - ended + 60)
    assert without_id(cluster, "forget", "--older-than", "0") == (0, "job job/2 is forgotten.\n")
    assert client.jobs() == ["job-live"]
    cluster.finish()


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ((), 2, "either a job's id or --older-than"),
        (("job", "--older-than", "1d"), 2, "either a job's id or --older-than"),
        (("--older-than", "old"), 2, "--older-than: expected a duration"),
        (("job",), 1, "there is no job 'job'"),
    ],
)
def test_mistakes_with_forget(cluster, words, code, text):
    found, output = without_id(cluster, "forget", *words)
    assert (found, text in output) == (code, True)
