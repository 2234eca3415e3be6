"""`resilient selftest` and the demo. The run on gloo is in tests/docs/test_selftest.py."""

import re
import signal
import socket
import sys

import pytest

from elastic_agent.selftest.local_job import local_etcd
from elastic_agent.selftest.trials import SCRIPTS
from rendezvous.errors import UsageError
from tests.support.cluster import BIN, ROOT, until
from tests.support.gpus import GPU, STANDIN, exhaustive

pytestmark = pytest.mark.timeout(900)


def rows_of(output):
    return [re.split(r"  +", row) for row in re.findall(r"(?m)^(?:plain|recoverable)  .*", output)]


ONE_SCRIPT = """
from elastic_agent.cli import main, selftest
from elastic_agent.selftest import trials
selftest.SCRIPTS, trials.SNAPSHOT_MEGABYTES = {}, 10
raise SystemExit(main.main())
"""


@pytest.mark.parametrize(
    ("platform", "scripts"),
    [
        pytest.param("standin", ["recoverable"], marks=STANDIN.marks),
        pytest.param("standin", SCRIPTS, marks=exhaustive(STANDIN).marks),
        pytest.param("gpu", SCRIPTS, marks=GPU.marks),
    ],
    indirect=["platform"],
)
def test_every_fault_is_recovered_from_and_nothing_is_left(cluster, platform, scripts):
    # One GPU is enough, and a scheduler's variables are not for the selftest's own agents.
    cluster.env |= {"STANDIN_DEVICES": "1", "PET_NNODES": "64", "SLURM_JOB_ID": "7"}
    if "STANDIN_DIR" in cluster.env:
        cluster.write(f"{cluster.env['STANDIN_DIR']}/sleeps-0", "")
    command = [BIN / "resilient"]
    if scripts != SCRIPTS:
        command = [sys.executable, "-c", ONE_SCRIPT.format(scripts)]
    selftest = cluster.execute(*command, "selftest", "--hang-timeout", "6")
    for script in scripts:
        selftest.says(f"starting a {script} script")
        selftest.says(f"{script} script: worker killed")
        selftest.says(f"{script} script: node killed")
    assert selftest.wait() == 0
    rows = rows_of(selftest.output)
    assert [(row[2], row[4]) for row in rows] == [("yes", "identical")] * 4 * len(scripts)
    assert all(float(row[3]) >= 6 for row in rows if row[1] in ("worker frozen", "worker hung"))
    survivors = {"plain": "was restarted", "recoverable": "kept its process"}
    assert [row[5] for row in rows] == [survivors[row[0]] for row in rows]
    assert re.search(r"training thread for [\d.]+ ms and the GPU for [\d.]+ ms", selftest.output)
    assert re.search(f"(?i)with {platform} on", selftest.output)
    assert not list(cluster.folder.glob("resilient-selftest-*"))


# After the first restart the checkpoint is wrong, and after the second no worker starts.
SABOTAGE = """
import os
restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
if restarts == 1 and os.environ["RANK"] == "0":
    import torch
    step, states = torch.load("checkpoint.pt")
    states["net"]["0.bias"] += 1e-6
    torch.save([step, states], "wrong.pt")
    os.replace("wrong.pt", "checkpoint.pt")
if restarts > 1:
    os._exit(3)
"""
SHORTER = """
from elastic_agent.cli import main, selftest
from elastic_agent.selftest import trials
trials.SNAPSHOT_MEGABYTES = 10
selftest.SCRIPTS, selftest.FAULTS = ["plain"], ["worker killed", "worker killed", "node killed"]
raise SystemExit(main.main())
"""


def test_it_fails_if_the_weights_differ_or_the_job_does_not_recover_and_needs_no_etcd(cluster):
    cluster.write("sitecustomize.py", SABOTAGE)
    env = {"PYTHONPATH": str(cluster.folder), "PATH": str(BIN), "CUDA_VISIBLE_DEVICES": ""}
    selftest = cluster.execute(sys.executable, "-c", SHORTER, "selftest", env=env)
    assert selftest.wait() == 1
    different, lost = rows_of(selftest.output)
    assert (different[2], different[4], lost[2]) == ("yes", "DIFFERENT", "NO")
    assert re.search(r"10 MB holds the training thread for [\d.]+ ms", selftest.output)
    assert "The node failure was skipped" in selftest.output
    [kept] = cluster.folder.glob("resilient-selftest-*")
    assert f"FAILED. The jobs' logs are in {kept}" in selftest.output
    assert "exited with code 3" in (kept / "job-1" / "log").read_text()


def test_a_signal_ends_it_with_all_that_it_has_started(cluster):
    selftest = cluster.execute(BIN / "resilient", "selftest")
    until(lambda: len(selftest.family()) >= 5, "etcd and three agents")
    selftest.signal(signal.SIGTERM)
    assert selftest.wait() == 143
    until(lambda: not cluster.processes(), "every process to end")


def test_its_etcd_ignores_the_users_etcd_variables_and_ends_with_the_block(cluster, monkeypatch):
    monkeypatch.setenv("PATH", cluster.env["PATH"])
    monkeypatch.setenv("ETCD_DATA_DIR", str(cluster.folder / "theirs"))
    with local_etcd(cluster.folder) as endpoint:
        host, port = endpoint.split(":")
        socket.create_connection((host, int(port))).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, int(port)))


def test_an_etcd_that_does_not_start_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "etcd").write_text("#!/bin/sh\necho no room; exit 1\n")
    (tmp_path / "etcd").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="no room"), local_etcd(tmp_path):
        pass


@pytest.mark.parametrize("seconds", ["0", "nan", "1e9"])
def test_a_hang_timeout_that_cannot_work_is_refused(cluster, seconds):
    selftest = cluster.execute(BIN / "resilient", "selftest", "--hang-timeout", seconds)
    assert (selftest.wait(), selftest.output[:22]) == (2, "error: --hang-timeout:")


@pytest.mark.long
@pytest.mark.exhaustive  # The selftest and the tutorial kill the same things.
def test_the_demo_ends_with_the_same_weights(cluster):
    demo = cluster.execute(sys.executable, ROOT / "examples" / "demo.py")
    demo.says("Now the same job")
    demo.says("SIGKILL to every process")
    assert demo.wait() == 0
    assert "The weights are bit-identical." in demo.output
