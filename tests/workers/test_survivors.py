"""The agent's end of `@recoverable`, with a worker that only speaks its protocol."""

import signal
from dataclasses import replace

import pytest

from elastic_agent.workers.snapshot_server import SnapshotServerProcess
from elastic_agent.workers.survivors import Survivors
from rendezvous.settings import Settings
from tests.support.launcher import ALONE, PATIENCE, announced
from tests.support.unkillable import unkillable

PARKS = """
import socket
address, token = sys.modules["_resilient_probe"].handle.recovery.split(":")
link = socket.socket(socket.AF_UNIX)
link.connect(f"\\0{address}")
link.sendall(f"{token} 0\\n".encode())
for order in map(json.loads, link.makefile()):
    if order["order"] == "abort":
        link.sendall(b'{"say": "aborting"}\\n{"say": "parked"}\\n')
    else:
        announce()
"""


@pytest.mark.parametrize(
    "next_round",
    [replace(ALONE, at_fault=0), replace(ALONE, seat=1), None],
    ids=["it is blamed", "another seat", "no seat"],
)
def test_a_parked_worker_that_outlives_sigkill_is_reported(job, loop, next_round):
    made = job(PARKS, kill_timeout=0.2)
    snapshot_server = SnapshotServerProcess(1, Settings("job"))
    survivors = Survivors(made.launcher, snapshot_server, is_own_error=lambda traceback: False)

    def call(work):
        return made.submit(work).result(PATIENCE)

    call(survivors.start(ALONE, made.endings.put))
    worker = announced("worker0")
    call(survivors.park(10))
    assert call(survivors.stop(signal.SIGTERM, 0))
    assert call(survivors.stop_parked(ALONE)) and worker.is_running()
    with unkillable(worker.pid):
        assert not call(survivors.stop_parked(next_round))
    call(snapshot_server.close())
    loop.call_soon_threadsafe(survivors._server.close)  # as the end of `asyncio.run` does
