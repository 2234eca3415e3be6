"""Runs work in background threads."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. An executor would keep a failed script from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=resolve, args=(future, work), daemon=True).start()
    return future


class SideThread:
    """Runs work in one daemon thread, in the order in which it is submitted.

    Unlike `in_thread`, `submit` does not wait for a thread to start, which takes milliseconds if no
    core is free.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._running = in_thread(self._work_through)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._queue.put(partial(resolve, future, work))
        return future

    def close(self) -> Future[None]:
        """End the thread after the submitted work. Return a future that is done at that end."""
        self._queue.put(None)
        return self._running

    def _work_through(self) -> None:
        while work := self._queue.get():
            work()
            del work  # Whatever it holds is freed now, and not when the next work arrives.


def resolve(future: Future[T], work: Callable[[], T]) -> None:
    """Run `work`, and give `future` its result or its error."""
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def done(result: Any = None) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
