"""The batch script, with real agents. Slurm's own two commands are stand-ins."""

import signal

import pytest

from tests.support.cluster import PUPPET, ROOT

SRUN = """\
#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
for node in a b; do SLURM_STEP_ID=0 PET_NODE_NAME=$node "$@" & done
wait
"""


@pytest.fixture
def batch(cluster):
    script = (ROOT / "examples" / "slurm" / "train.sbatch").read_text()
    for old, new in (
        ("--nnodes 4 --nproc-per-node gpu", "--nnodes 2"),
        ("examples/slurm/policy.yaml", "policy.yaml"),
        ("examples/train.py", str(PUPPET)),
    ):
        script = script.replace(old, new)
    cluster.policy(timeouts={"join": 6})
    cluster.write("srun", SRUN).chmod(0o755)
    cluster.write("scontrol", '#!/bin/sh\necho scontrol "$@"').chmod(0o755)
    env = {"ETCD": cluster.endpoint, "SLURM_JOB_ID": cluster.job_id}
    env["PATH"] = f"{cluster.folder}:{cluster.env['PATH']}"
    running = cluster.execute("bash", cluster.write("train.sbatch", script), env=env)
    cluster.round(1)
    return running


def test_when_the_spares_run_out_it_is_requeued_without_the_bad_node(cluster, batch):
    worker = cluster.round(1)[1]
    cluster.order(worker, "raise RuntimeError('GPU has fallen off the bus')")
    assert batch.wait() == 0
    batch.says(f"requeuehold .*\n.*update JobId=.* ExcNodeList={worker.node}\n.*release")


def test_before_the_time_limit_it_is_stopped_and_requeued(batch):
    batch.signal(signal.SIGUSR1)
    assert batch.wait() == 0
    batch.says("workers get SIGTERM(.|\n)*requeuehold .*\n.*release")


def test_a_job_that_succeeds_is_not_requeued(cluster, batch):
    cluster.finish(batch)
    assert "scontrol" not in batch.output
