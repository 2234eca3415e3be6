"""Runs work in background threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. An executor would keep a failed script from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=resolve, args=(future, work), daemon=True).start()
    return future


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
