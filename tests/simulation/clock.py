"""An event loop whose time jumps to the next timer."""

import asyncio
import selectors
from unittest import mock

EPOCH = 1.8e9  # the wall clock when a simulation begins


class _Jumping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could ever happen"
        self.now += max(timeout, 1e-6)  # Nothing takes no time, so a busy loop shows as one.
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _Jumping()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now


def run(coroutine):
    loop = VirtualLoop()
    try:
        with mock.patch("time.time", lambda: EPOCH + loop.time()):
            return loop.run_until_complete(coroutine)
    finally:
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
