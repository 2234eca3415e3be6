"""The agent's end of the probes, with a real worker on a real socket."""

import asyncio
import contextlib
import os
import subprocess
import sys

from elastic_agent.monitor.probes import SocketProbes
from elastic_agent.workers.environment import BOOT

WORKER = """
import sys
sys.stdin.read()
raise ValueError("a bad batch")
"""


def test_a_question_that_crosses_a_workers_exit_does_not_lose_its_error():
    async def ask_too_late(probes):
        probes.server.open()
        env = {**os.environ, **probes.begin_round(), "RANK": "0", "PYTHONPATH": BOOT}
        with (
            contextlib.closing(probes.server),
            subprocess.Popen([sys.executable, "-c", WORKER], env=env, stdin=subprocess.PIPE) as run,
        ):
            while not await probes.read():
                assert run.poll() is None
                await asyncio.sleep(0.01)
            run.communicate()  # This blocks, so the last line is still unread at the next question.
            await probes.read()

    asyncio.run(ask_too_late(probes := SocketProbes(workers=1)))
    assert probes.uncaught(0).traceback.endswith("ValueError: a bad batch\n")
