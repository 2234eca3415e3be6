"""What workers leave behind is cleaned up, and what they leave running is not cut short."""

import os
import signal
import uuid
from pathlib import Path

import pytest

from tests.support.cluster import BIN, until
from tests.support.observed import until_warm
from tests.support.processes import is_dead

LAUNCHERS = pytest.mark.parametrize("ours", [[], ["--agent", "resilient"]], ids=["stock", "ours"])

# Rank 0 owns named memory, and is slow to exit when its peer has failed.
NAMED_MEMORY = """
import os, signal, sys, time
from multiprocessing.shared_memory import SharedMemory
name, is_first = sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(3), sys.exit(1)))
    memory = SharedMemory(name, create=True, size=4096)
    open("made", "w")
    time.sleep(1000 * is_first)
    memory.unlink()
    print("made again")
elif is_first:
    while not os.path.exists("made"):
        time.sleep(0.01)
    sys.exit(1)
"""
OWN_MEMORY = """
from multiprocessing.shared_memory import SharedMemory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory = SharedMemory(create=True, size=4096)
import yaml, elastic_agent; elastic_agent.heartbeat()
note("memory", name=memory.name, is_warm="_resilient_warm.server" in sys.modules)
"""
SLOW_SAVE = """
import os, sys, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    sys.exit(0)
while os.environ["RANK"] == "1":
    if os.path.exists("model.pt"):
        os.kill(os.getpid(), 9)
    time.sleep(0.01)
with open("model.pt", "wb", buffering=0) as file:
    for _ in range(25):
        file.write(bytes(1000))
        time.sleep(0.05)
"""
WARM = """
import yaml, elastic_agent; elastic_agent.heartbeat()
note("warm", is_warm="_resilient_warm.server" in sys.modules)
"""
UPLOAD = """
import subprocess, sys
subprocess.Popen([sys.executable, "upload.py", "--token=hunter2"], start_new_session=True)
"""


@LAUNCHERS
def test_named_memory_is_freed_before_the_next_round(cluster, ours):
    flags = [*ours, "--standalone", "--nproc-per-node", 2, "--max-restarts", 1]
    agent = cluster.torchrun(*flags, cluster.write("train.py", NAMED_MEMORY), uuid.uuid4().hex)
    assert agent.wait() == 0
    assert "made again" in agent.output and "FileExistsError" not in agent.output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP], ids=["killed", "hung up"])
@pytest.mark.parametrize("round_", [1, 2], ids=["cold", "warm"])
def test_an_agent_that_ends_leaves_no_shared_memory(cluster, number, round_):
    cluster.size = 1
    cluster.opening(OWN_MEMORY)
    agent = cluster.start("a")
    if round_ == 2:
        until_warm(cluster)
        os.kill(cluster.round(1)[0].pid, signal.SIGKILL)
    memory = cluster.until_noted("memory", round_)[-1]
    assert memory.is_warm == (round_ == 2)
    family = agent.family()
    agent.signal(number)
    until(lambda: all(map(is_dead, family)))
    assert not Path("/dev/shm", memory.name).exists()


def test_torchs_manager_frees_its_memory(cluster):
    cluster.size = 1
    cluster.opening("""
        if ROUND == 1:
            import torch
            torch.multiprocessing.set_sharing_strategy("file_system")
            tensor = torch.ones(9).share_memory_()
            note("memory")
    """)
    agent = cluster.start("a", env={"TMPDIR": "/tmp"})  # The path of its socket must be short.
    [worker] = cluster.until_noted("memory")
    [manager] = (p for p in agent.family() if p.name().startswith("torch_shm"))
    [memory] = Path("/dev/shm").glob(f"torch_{worker.pid}_*")
    os.kill(worker.pid, signal.SIGKILL)
    cluster.round(2)
    until(lambda: is_dead(manager))
    assert not memory.exists()


def test_a_peers_crash_does_not_tear_a_save(cluster):
    flags = ["--agent", "resilient", "--standalone", "--nproc-per-node", 2]
    assert cluster.torchrun(*flags, cluster.write("train.py", SLOW_SAVE)).wait() == 0
    assert (cluster.folder / "model.pt").stat().st_size == 25_000


@pytest.mark.parametrize("round_", [1, 2], ids=["cold", "warm"])
def test_a_last_upload_outlives_the_agent_and_can_still_print(cluster, round_):
    cluster.size = 1
    waiting = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    cluster.write("upload.py", f"{waiting}print('all is uploaded')")
    cluster.opening(f"{WARM}if ROUND == {round_}: exec({UPLOAD!r})")
    agent = cluster.start("a")
    if round_ == 2:
        until_warm(cluster)
        os.kill(cluster.round(1)[0].pid, signal.SIGKILL)
    assert cluster.until_noted("warm", round_)[-1].is_warm == (round_ == 2)
    # The fork server's keeper is above a warm worker's, and must leave the upload alone too.
    keepers = agent.process.children() if round_ == 2 else []
    cluster.finish()
    agent.says(r"has left python\S* upload.py \(pid \d+\) running, and this agent does not wait")
    until(lambda: all(map(is_dead, keepers)))
    cluster.write("go", "")
    until(lambda: "all is uploaded" in agent.output)
    assert "hunter2" not in agent.output


def test_the_wait_for_a_leftover_yields_to_a_signal(cluster):
    cluster.policy(timeouts={"stop_grace": "never"})
    cluster.write("upload.py", "import time; time.sleep(1000)")
    as_a_task = ["sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "-", BIN / "resilient", "run"]
    agent = cluster.execute(*as_a_task, cluster.write("train.py", UPLOAD))
    agent.says("which has unlimited time to end")
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143
