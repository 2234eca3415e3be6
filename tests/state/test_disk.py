"""What becomes of a job when memory does not have its state, and when its disk is bad."""

import os
import re
import shutil
import signal

import pytest

from elastic_agent import JobClient
from elastic_agent.cli.dashboard import metrics
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.checkpoints.parts import Checkpoint
from elastic_agent.runtime.errors import SaveError
from tests.state.waiting import until_round_2_waits
from tests.support.cluster import BIN, ROOT, needs_fsdp, until
from tests.support.observed import restore_in
from tests.support.training import COUNTER, checkpoints


def stop_all(cluster):
    """With a preemption notice to each, one after another."""
    for agent in [agent for agent in cluster.agents if agent.is_running]:
        agent.signal(signal.SIGTERM)
        assert agent.wait() == 143


def hold(training, name, rank=0, first="pass"):
    """Keep a rank between two steps. Its peers then have no send under way, to be stuck in."""
    training.order(rank, "pause", f"{first}; note({name!r}); time.sleep(999)")
    training.cluster.until_noted(name)


def test_the_disk_serves_when_memory_cannot_until_it_is_lost_too(training, cluster):
    folder = cluster.folder / "ckpt"
    training.start("--checkpoint-dir", folder, script=COUNTER, warm_start=False)
    until(lambda: checkpoints(folder)[:1] > [10])
    stop_all(cluster)
    _, whole, torn = checkpoints(folder)
    assert torn == training.committed() + 1  # The workers were signalled inside that commit.

    part = folder / f"step-{torn:09d}" / "__1_0.distcp"
    part.write_bytes(part.read_bytes()[:-100])
    agents = [cluster.start("node2"), cluster.start("node3")]
    assert training.restarts() == whole
    output = "".join(agent.output for agent in agents)
    assert f"{torn} is incomplete or damaged on rank 1, and is skipped" in output
    lost = "1 step is" if torn - whole == 1 else f"{torn - whole} steps are"
    assert f"ckpt. {lost} lost: the job had reached step {torn}." in output

    stop_all(cluster)
    shutil.rmtree(folder)
    agents = [cluster.start("node4"), cluster.start("node5")]
    assert [agent.wait() for agent in agents] == [1, 1]
    assert re.search(
        r"the job had reached step \d+, .* has no checkpoint", cluster.status()["reason"]
    )


def test_a_rank_that_cannot_unwind_still_saves_on_a_preemption_notice(training, cluster):
    folder = cluster.folder / "ckpt"
    timeouts = {"stop_grace": 3600}  # which is not waited out, once the save is over
    training.start(
        "--checkpoint-dir", folder, "--save-every", 10**6, timeouts=timeouts, warm_start=False
    )
    deaf = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})"
    hold(training, "stuck", rank=1, first=deaf)

    cluster.on("node0").signal(signal.SIGTERM)
    assert cluster.on("node0").wait() == 143
    assert checkpoints(folder) in ([training.committed() - 1], [training.committed()])
    [checkpoint] = map(Checkpoint, folder.glob("step-*"))
    for part in map(checkpoint.part, (0, 1)):  # Each read checks the tensor against its digest.
        assert [part.read(name) for name in part.digests]
    cluster.on("node1").says("rank 1 has not left its recoverable function")
    until_round_2_waits(cluster)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param("with_state.py", marks=[pytest.mark.long, pytest.mark.exhaustive]),
        pytest.param("recoverable_ddp.py", marks=[pytest.mark.long, pytest.mark.exhaustive]),
        pytest.param("recoverable_fsdp.py", marks=[needs_fsdp, pytest.mark.long]),
    ],
)
def test_an_example_resumes_under_stock_torchrun_from_what_our_agent_saved(cluster, example):
    def run(*agent, folder, steps):
        script = [ROOT / "examples" / example, "--checkpoint-dir", folder, "--steps", steps]
        launched = cluster.torchrun(
            *agent, "--standalone", "--nproc-per-node", 2, "--local-addr", "127.0.0.1", *script
        )
        assert launched.wait() == 0
        return launched

    ours = run("--agent", "resilient", folder="ckpt", steps=120)
    assert checkpoints(cluster.folder / "ckpt") == [100, 120]
    shutil.rmtree(cluster.folder / "ckpt" / "step-000000120")
    stock = run(folder="ckpt", steps=120)
    stock.says("restored step 100")
    assert stock.says("final weights: .*")[0] == ours.says("final weights: .*")[0]


@pytest.mark.parametrize(
    ("make_unreadable", "rounds"),
    [(os.mkdir, 2), pytest.param(os.mkfifo, 1, marks=[pytest.mark.long, pytest.mark.exhaustive])],
    ids=["errors", "a stall"],
)
def test_saves_go_on_after_restarts_that_could_not_use_the_folder(
    training, cluster, make_unreadable, rounds
):
    folder = cluster.folder / "ckpt"
    training.start("--checkpoint-dir", folder, script=COUNTER, seats=1, warm_start=False)
    log, agent = folder / "_resilient_runs.jsonl", cluster.on("node0")
    first_writer = Folder(folder).writer()
    log.rename(cluster.folder / "log")
    make_unreadable(log)
    for _ in range(rounds):
        os.kill(training.ranks[0].pid, signal.SIGKILL)
        step = training.restarts()
    agent.says(r"cannot use \S*ckpt: .* The state is in memory")
    until(lambda: max(checkpoints(folder), default=0) > step + 10)
    assert Folder(folder).writer() == first_writer

    if log.is_fifo():  # End the reads that wait for it.
        writing = os.open(log, os.O_RDWR)
        log.unlink()
        os.close(writing)
    else:
        log.rmdir()
    until(lambda: Folder(folder).writer() != first_writer)
    with pytest.raises(SaveError, match="has taken over"):
        Folder(folder).check_writer([first_writer])
    cluster.finish()
    assert checkpoints(folder)[-1] == training.committed()
    assert cluster.status()["failed_saves"] == 0


def with_a_mount(cluster):
    """Start an agent that has a small file system of its own at `disk`."""
    (cluster.folder / "disk").mkdir(exist_ok=True)
    mount = 'mount -t tmpfs -o size=1m none disk && exec "$@"'
    torchrun = [BIN / "torchrun", *map(str, cluster.arguments())]
    return cluster.execute("unshare", "-rm", "sh", "-c", mount, "sh", *torchrun)


@pytest.mark.long
@pytest.mark.parametrize(
    ("damage", "error"),
    [
        ("os.system('cat /dev/zero > disk/filler')", "No space left on device"),
        pytest.param(
            "while os.system('mount -o remount,ro disk'): pass",
            "Read-only file system",
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["full", "read-only"],
)
def test_a_killed_worker_goes_on_from_memory_however_bad_the_disk(training, cluster, damage, error):
    training.prepare(
        "--checkpoint-dir", "disk/ckpt", script=COUNTER, seats=1, workers=2, warm_start=False
    )
    training.order(0, "step5", damage)
    agent = with_a_mount(cluster)
    training.ranks = training.next_round()
    agent.says(f"is not saved in .*ckpt: .*{error}")
    os.kill(training.ranks[1].pid, signal.SIGKILL)
    assert training.restarts() >= 10
    assert restore_in(cluster, 2)[1] == "memory"

    (cluster.folder / "finish").touch()
    assert agent.wait() == 1
    assert re.search(f"the last save has failed: .*{error}", cluster.status()["reason"])


@pytest.mark.parametrize(
    "ending",
    [
        "exit",
        pytest.param("close", marks=pytest.mark.long),
        pytest.param("return", marks=[pytest.mark.long, pytest.mark.exhaustive]),
    ],
)
def test_a_failed_save_is_an_event_and_a_metric_and_the_last_fails_the_job(
    training, cluster, ending
):
    disk = cluster.folder / "disk"
    flags = ["--checkpoint-dir", disk / "ckpt", "--ending", ending]
    training.order(0, "step5", "os.rename('disk', 'gone'); open('disk', 'w').close()")
    training.start(*flags, script=COUNTER, warm_start=False)
    client = JobClient(cluster.endpoint, cluster.job_id)
    event = next(event for event in client.events() if event["type"] == "save_failed")
    assert f"is not saved in {disk}/ckpt: on rank" in event["message"]
    assert "checkpoint" in cluster.resilient("status")[1]

    (cluster.folder / "finish").touch()
    assert [agent.wait() for agent in cluster.agents] == [1, 1]
    assert re.search("the last save has failed: .*Not a directory", cluster.status()["reason"])
    status = client.status()
    assert status["restarts"] == 0
    samples = {name: value for name, _, value in metrics._samples(status, client.history())}
    assert samples["failed_saves_total"] >= 1


@pytest.mark.long
@pytest.mark.parametrize("seat", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_spare_that_lacks_the_mount_is_at_fault_and_another_takes_the_seat(
    training, cluster, seat
):
    folder = cluster.folder / "ckpt"
    training.start("--checkpoint-dir", folder, script=COUNTER, warm_start=False)
    until(lambda: checkpoints(folder))
    unfit = cluster.start("unfit", env={"MOUNTED_AT": str(cluster.folder / "bare")})
    until(lambda: cluster.status()["spares"], "a spare")
    cluster.on(f"node{seat}").kill_node()
    assert unfit.wait() == 200
    [exclusion] = cluster.status()["excluded"]
    assert exclusion["node"] == "unfit"
    assert "this node cannot see checkpoint_dir" in exclusion["reason"]

    cluster.start("fit")
    assert training.restarts(skipping=1) >= 10
    cluster.finish()
