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
        """Before Python 3.11.3, one that runs out in a cancelled task's cleanup cancels that."""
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
    """Return or raise what the first to end does, once the others have been cancelled."""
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
    """Says that something changed. Waiters look for themselves, so no change is ever missed."""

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
