"""The agent's signal handlers."""

import asyncio
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from rendezvous.errors import UsageError

if TYPE_CHECKING:
    from elastic_agent.agent.agent import Agent

STOCK_DEFAULT = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"


def stop_signals(to_handle: str = STOCK_DEFAULT) -> set[signal.Signals]:
    """Return the signals that tell the agent to stop, given `--signals-to-handle`.

    The default signals are always included, unless `nohup` or a shell's `&` has ignored them.
    """
    usual = {number for number in _named(STOCK_DEFAULT) if not _is_ignored(number)}
    return {signal.SIGTERM} | usual | (set() if to_handle == STOCK_DEFAULT else _named(to_handle))


def exit_on_stop_signals() -> None:
    """Exit on a stop signal while no agent is running. Without a handler, PID 1 would ignore it."""

    def leave(number: int, frame: FrameType | None) -> None:
        sys.exit(128 + number)

    if _is_main_thread():
        for number in stop_signals():
            signal.signal(number, leave)


@contextlib.contextmanager
def signals_to(agent: "Agent", numbers: set[signal.Signals]) -> Iterator[None]:
    """Route signals to the agent, if this is the main thread. Call this on the event loop."""
    if not _is_main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    before = {number: signal.getsignal(number) for number in (*numbers, signal.SIGTSTP)}
    if not _is_ignored(signal.SIGTSTP):
        loop.add_signal_handler(signal.SIGTSTP, _suspend, agent)
    for number in numbers:
        loop.add_signal_handler(number, agent.stop, int(number))
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in before.items():
            if loop.remove_signal_handler(number) and handler is not None:
                signal.signal(number, handler)


def _suspend(agent: "Agent") -> None:
    """Handle Ctrl-Z. The terminal cannot stop the workers, which have sessions of their own."""
    workers = agent.workers
    if workers:
        workers.suspend()
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)  # Returns after `fg` or `bg`.
    signal.signal(signal.SIGTSTP, handler)
    if workers:
        workers.resume()


def _named(text: str) -> set[signal.Signals]:
    numbers: set[signal.Signals] = set()
    for name in filter(None, map(str.strip, text.split(","))):
        number = signal.Signals.__members__.get(f"SIG{name.upper().removeprefix('SIG')}")
        if number is None or number in (signal.SIGKILL, signal.SIGSTOP):
            raise UsageError(
                f"--signals-to-handle: {name!r} is not a signal that can be handled. "
                "Write a list such as SIGTERM,SIGINT,SIGUSR1."
            )
        numbers.add(number)
    return numbers


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
