import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rendezvous.errors import UsageError
from tests.support.launcher import PATIENCE, ROOT


def train(label, size):
    if os.environ["LOCAL_RANK"] == "1":
        raise ValueError("bad batch")
    return label, multiprocessing.get_start_method(), bytes(size)


def test_a_callables_result_or_traceback_comes_back(job):
    running = job(command=[train, "rank ${local_rank}", 1_000_000], workers=2)
    good, bad = running.run(seat=1, size=2)
    assert good.finished
    assert running.launcher.return_values == {2: ("rank 0", "spawn", bytes(1_000_000))}
    assert bad.exit_code == 1
    assert bad.recorded.endswith("ValueError: bad batch\n")


def test_a_callable_may_live_in_the_main_module():
    Path("launch.py").write_text(f"""
import asyncio, sys
sys.path.insert(0, {str(ROOT)!r})

class Score(int):
    pass

def train():
    return Score(7)

async def main():
    from torch.distributed.elastic.agent.server import WorkerSpec
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from elastic_agent.workers.launcher import ProcessLauncher
    from tests.support.launcher import ALONE

    launcher = ProcessLauncher(WorkerSpec("r", 1, None, entrypoint=train), DefaultLogsSpecs("logs"))
    endings = asyncio.Queue()
    workers = await launcher.start(ALONE, endings.put_nowait)
    await endings.get()
    await workers.stop(15, 1)
    launcher.close()
    print(launcher.return_values, type(launcher.return_values[0]) is Score)

if __name__ == "__main__":
    asyncio.run(main())
""")
    output = subprocess.check_output([sys.executable, "launch.py"], text=True, timeout=PATIENCE)
    assert output == "{0: 7} True\n"


@pytest.mark.parametrize(
    "command", [[lambda: None], [print, threading.Lock()]], ids=["lambda", "lock"]
)
def test_what_cannot_be_pickled_is_refused_at_once(job, command):
    with pytest.raises(UsageError, match="cannot be pickled"):
        job(command=command)


def test_an_unknown_start_method_is_refused(job):
    with pytest.raises(UsageError, match="unknown start method 'spoon'"):
        job(command=[print], start_method="spoon")
