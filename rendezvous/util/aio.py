"""The few asyncio idioms that everything here shares."""

import asyncio
import contextlib
import math
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

__all__ = ["Condition", "LoopThread", "forever", "now", "race", "timeout", "within"]

T = TypeVar("T")

timeout: Callable[[float | None], contextlib.AbstractAsyncContextManager[object]]

if sys.version_info >= (3, 11):

    @contextlib.asynccontextmanager
    async def _mended_timeout(seconds: float | None) -> AsyncIterator[None]:
        """`asyncio.timeout`, without a bug of Python 3.11.0 to 3.11.2.

        In those versions, a timeout that expires while a cancelled task cleans up raises
        `CancelledError` in place of `TimeoutError`, which cuts the clean-up short.
        """
        task = asyncio.current_task()
        assert task
        earlier = task.cancelling()
        try:
            async with asyncio.timeout(seconds) as limit:
                yield
        except asyncio.CancelledError:
            if limit.expired() and task.cancelling() <= earlier:
                raise TimeoutError from None
            raise

    timeout = asyncio.timeout if sys.version_info >= (3, 11, 3) else _mended_timeout
else:
    from async_timeout import timeout


def now() -> float:
    """Seconds on the loop's monotonic clock, the only clock that decisions use."""
    return asyncio.get_running_loop().time()


async def race(*contenders: Awaitable[T]) -> T:
    """Return or raise as the first contender to end does, after cancelling the others."""
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def within(seconds: float, work: Awaitable[object]) -> bool:
    """Return whether `work` ended in time, and cancel it if not. `seconds` may be infinite."""
    with contextlib.suppress(asyncio.TimeoutError):
        async with timeout(None if math.isinf(seconds) else seconds):
            await work
            return True
    return False


async def forever() -> None:
    await asyncio.Event().wait()


class Condition:
    """Wakes tasks when something may have changed, like `asyncio.Condition` without the lock.

    `until` tests its condition before it waits, so it cannot miss an earlier change.
    """

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def next(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()


class LoopThread:
    """An event loop on its own thread, for blocking code. The caller may be in a loop itself."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="resilient-asyncio", daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Block until `work` is done. If the caller is interrupted, `work` is cancelled."""
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Cancel the remaining tasks, and wait up to a second for their clean-up."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(1)

    def _run(self) -> None:
        # Not `asyncio.run`: its clean-up starts a thread, which fails in an `atexit` handler.
        with contextlib.closing(self.loop) as loop:
            loop.run_forever()
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))
            loop.run_until_complete(loop.shutdown_asyncgens())
