"""Whose a checkpoint folder is, and what a checkpoint says of itself."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic_agent import State
from elastic_agent.runtime.checkpoints import claim
from elastic_agent.runtime.checkpoints.claim import Claim
from elastic_agent.runtime.checkpoints.parts import MismatchError
from tests.support.cluster import until
from tests.support.resumes import as_run
from tests.support.training import COUNTER, checkpoints


def count(folder, steps, by=1):
    """Return the step that is restored, and the count at the end."""
    with State(folder, save_every=10, overhead=None) as state:
        first = state.restore(seen=(seen := {"count": 0}))
        for step in range(first, steps):
            seen["count"] += by
            state.commit(step + 1)
    return first, seen["count"]


def test_a_renamed_checkpoint_keeps_its_step(tmp_path):
    count(tmp_path, 30)
    (tmp_path / "step-000000010").rename(tmp_path / "step-000000040")
    (tmp_path / "step-000000030").rename(tmp_path / "step-000000005")
    assert count(tmp_path, 50) == (30, 50)


@pytest.mark.parametrize("text", ["", '{"step": 90, "run": ""}'])
def test_a_checkpoint_whose_step_is_damaged_is_passed_over(tmp_path, text):
    count(tmp_path, 20)
    (tmp_path / "step-000000020" / "about.json").write_text(text)
    assert count(tmp_path, 25) == (10, 25)


@pytest.mark.parametrize("name", ["step-000000010", "step-000000099", "copy"])
def test_one_steps_folder_is_refused_as_a_checkpoint_dir(tmp_path, name):
    count(tmp_path, 10)
    shutil.copytree(tmp_path / "step-000000010", tmp_path / "copy")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(MismatchError, match="is one step of a checkpoint folder"):
        count(tmp_path / name, 20)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_run_restores_only_what_it_has_written_or_begun_from(tmp_path):
    folder = tmp_path / "ours"
    with as_run("other"):
        count(tmp_path / "other", 40, by=100)
    with as_run("earlier"):
        count(folder, 10)
    with as_run("ours"):
        assert count(folder, 10) == (10, 10)
        shutil.copytree(tmp_path / "other" / "step-000000040", folder / "step-000000040")
        assert count(folder, 20) == (10, 20)
        assert count(folder, 30) == (20, 30)


@pytest.fixture
def on_other_machines(monkeypatch):
    monkeypatch.setattr(claim, "_machine", lambda: os.urandom(8).hex())
    monkeypatch.setattr(claim, "RENEW_EVERY", 0.05)


def test_the_claim_of_a_job_elsewhere_holds_while_it_is_renewed(
    tmp_path, on_other_machines, monkeypatch
):
    prefix = str(tmp_path / "claim_")
    first = Claim(prefix, "first", "worker")
    assert first.acquire() == ""
    assert Claim(prefix, "second", "worker").acquire().startswith(f"process {os.getpid()} on ")
    left_behind = until((tmp_path / "claim_first_worker").read_text)
    first.release()
    until(lambda: not os.listdir(tmp_path))

    monkeypatch.setattr(claim, "LAPSES_AFTER", 0.3)
    (tmp_path / "claim_killed_worker").write_text(left_behind)
    (tmp_path / "claim_torn_worker").write_text("{")
    last = Claim(prefix, "second", "worker")
    assert last.acquire() == ""
    assert os.listdir(tmp_path) == ["claim_second_worker"]
    last.release()


def test_of_jobs_that_start_together_one_gets_the_folder(tmp_path, on_other_machines):
    claims = [Claim(str(tmp_path / "claim_"), f"job{n}", "worker") for n in range(6)]
    with ThreadPoolExecutor(len(claims)) as pool:
        assert list(pool.map(Claim.acquire, claims)).count("") == 1
    for one in claims:
        one.release()


def test_a_live_jobs_folder_is_refused_even_between_rounds_and_a_killed_ones_is_not(
    training, cluster
):
    folder = cluster.folder / "ckpt"
    training.start("--checkpoint-dir", "ckpt", script=COUNTER, seats=1, warm_start=False)
    until(lambda: checkpoints(folder))
    training.order(0, "start", "note('held'); time.sleep(999)")
    os.kill(training.ranks[0].pid, signal.SIGKILL)
    cluster.until_noted("held")
    agent = cluster.on("node0")
    with pytest.raises(MismatchError, match=f"in use by another job .process {agent.process.pid}"):
        State(folder).restore()

    agent.kill_node()
    with State(folder) as state:
        assert state.restore() == checkpoints(folder)[-1]
    launches = (folder / "_resilient_runs.jsonl").read_text().split("\n")[1:]
    first, second = map(json.loads, launches)
    assert (first["script"], second["began_from"]) == ("counter.py", first["run"])
