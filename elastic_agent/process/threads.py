"""Blocking calls, kept off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from elastic_agent.runtime import threads

T = TypeVar("T")


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Start `call` in a daemon thread of its own.

    With `asyncio.to_thread`, a call that is stuck on a dead file system would occupy the pool, and
    keep the agent from exiting.
    """
    return asyncio.wrap_future(threads.in_thread(call))
