import asyncio
import dataclasses
import os
import signal
import threading

import psutil
import pytest
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

from elastic_agent.workers.launcher import ProcessLauncher
from tests.support.launcher import PATIENCE, Job, python, standard_streams, until


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    """Run in an empty directory, and leave no process behind."""
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    yield
    until(lambda: set(psutil.Process().children(recursive=True)) <= before)


@pytest.fixture
def loop():
    loop = asyncio.new_event_loop()
    errors = []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    until(lambda: not asyncio.all_tasks(loop))
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert errors == []


@pytest.fixture
def job(loop, tmp_path):
    """Makes a `Job`. Its console is the files `out` and `err`, unless descriptors are given."""
    jobs = []

    def make(
        script=None,
        *,
        command=None,
        workers=1,
        logs=None,
        spec=None,
        stdout=None,
        stderr=None,
        **options,
    ):
        entrypoint, *args = command or python(script)
        if missing := set(spec or ()) - {field.name for field in dataclasses.fields(WorkerSpec)}:
            pytest.skip(f"this torch has no {missing.pop()}")
        spec = WorkerSpec(
            "trainer", workers, None, entrypoint=entrypoint, args=tuple(args), **(spec or {})
        )
        if logs is None or isinstance(logs, dict):
            logs = DefaultLogsSpecs(**{"log_dir": os.fspath(tmp_path / "logs"), **(logs or {})})
        with (
            open("out", "ab") as out,
            open("err", "ab") as err,
            standard_streams(stdout or out.fileno(), stderr or err.fileno()),
        ):
            jobs.append(Job(loop, ProcessLauncher(spec, logs, **options), workers))
        return jobs[-1]

    yield make
    for made in jobs:
        if made.running:
            made.begin_stop(signal.SIGKILL, 0).result(PATIENCE)
        made.launcher.close()
