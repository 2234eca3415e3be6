"""The few asyncio idioms that everything here shares."""

import asyncio
import contextlib
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

__all__ = ["Condition", "forever", "now", "race", "timeout", "within"]

T = TypeVar("T")

timeout: Callable[[float | None], contextlib.AbstractAsyncContextManager[object]]

if sys.version_info >= (3, 11):

    @contextlib.asynccontextmanager
    async def _mended_timeout(seconds: float | None) -> AsyncIterator[None]:
        """`asyncio.timeout`, with a bug of Python 3.11.0 to 3.11.2 mended.

        There, a timeout that expires while a cancelled task cleans up raises `CancelledError` in
        place of `TimeoutError`, which cuts the clean-up short.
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
    """Return or raise what the first one to end does, after cancelling the others."""
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def within(seconds: float, work: Awaitable[object]) -> bool:
    """Whether `work` ended in time. It is cancelled if not. `seconds` may be infinite."""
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
        self._rung = asyncio.Event()

    def notify(self) -> None:
        self._rung.set()
        self._rung = asyncio.Event()

    async def next(self) -> None:
        await self._rung.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()
