"""After a success, a worker's child is left running unless it holds a GPU."""

import os
import re
import signal
from pathlib import Path

import pytest
from torch.distributed.elastic.multiprocessing import Std

from elastic_agent.process import inspection
from elastic_agent.workers import leftovers
from tests.support.launcher import PATIENCE, announced, until
from tests.support.processes import is_dead

UPLOAD = """
if os.fork() == 0:
    announce("upload"); wait_for("go"); print("uploaded"); os._exit(0)
wait_for("upload.pid")
"""


@pytest.fixture(autouse=True)
def a_file_for_a_gpu(monkeypatch, caplog):
    caplog.set_level("INFO", "elastic_agent")
    monkeypatch.setattr(inspection, "GPU_DEVICE", re.compile(".*/gpu"))
    monkeypatch.setattr(leftovers, "_QUIET_WAIT", 0.01)


def begin_success(running, grace):
    assert running.ending().finished
    return running.submit(running.workers.wait_for_leftovers(grace))


def test_only_the_holder_of_a_gpu_is_killed_and_the_others_output_is_kept(job, caplog):
    setup = "os.open('gpu', os.O_CREAT), signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    hold = f"child('holder', setup=lambda: ({setup}))"
    running = job(UPLOAD + hold, logs={"redirects": Std.OUT}).start()
    upload, holder = announced("upload"), announced("holder")
    begin_success(running, 0.1).result(PATIENCE)
    running.stop(signal.SIGKILL, 0)
    running.launcher.close()
    assert is_dead(holder) and not is_dead(upload)
    assert re.search(rf"killing \S+ \(pid {holder.pid}\), which rank 0 has left", caplog.text)
    Path("go").touch()
    [log] = Path("logs").rglob("stdout.log")
    until(lambda: log.read_text() == "uploaded\n")


def test_an_upload_is_waited_for_where_the_agents_exit_would_end_it(job, caplog, monkeypatch):
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))
    running = job(UPLOAD).start()
    waiting = begin_success(running, PATIENCE)
    until(lambda: "Slurm's step ends with this agent" in caplog.text)
    assert not waiting.done()
    Path("go").touch()
    waiting.result(PATIENCE)
    until(lambda: Path("out").read_text() == "uploaded\n")
