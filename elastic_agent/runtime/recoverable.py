"""`elastic_agent.recoverable`."""

import contextlib
import functools
import importlib
import itertools
import os
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import torch

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.recovery import nccl
from elastic_agent.runtime.recovery.groups import Groups
from elastic_agent.runtime.recovery.link import Link, connect
from elastic_agent.runtime.state.hyperparameters import Choice
from elastic_agent.runtime.state.settings import CheckpointDir, Settings
from elastic_agent.runtime.state.state import Engine, State, state_with

P = ParamSpec("P")
T = TypeVar("T")
Training = Callable[Concatenate[State, P], T]

_calls = itertools.count()


@overload
def recoverable(function: Training[P, T], /) -> Callable[P, T]: ...
@overload
def recoverable(
    *,
    checkpoint_dir: CheckpointDir = None,
    save_every: int = 100,
    keep: int = 3,
    overhead: float | None = None,
    hyperparameters: Choice = None,
    reset: Collection[str] = (),
    keep_every: int | None = None,
) -> Callable[[Training[P, T]], Callable[P, T]]: ...


def recoverable(
    function: Any = None,
    /,
    *,
    checkpoint_dir: CheckpointDir = None,
    save_every: int = 100,
    keep: int = 3,
    overhead: float | None = None,
    hyperparameters: Choice = None,
    reset: Collection[str] = (),
    keep_every: int | None = None,
) -> Any:
    """Decorate a training function so that it is called again, in the same process, after a fault.

    When another rank fails, the process groups are aborted and the function unwinds. It is then
    called again for the next round, while the process keeps whatever was loaded or compiled outside
    the function. Under another launcher the function is called once, only checkpoints survive a
    failure, and the steps after the last regular checkpoint are not saved when it returns.

    The function receives a new `State` as its first argument, followed by the caller's arguments.
    That `State` is closed when the function returns. The function must create its own process
    groups, device meshes and DDP or FSDP wrappers, and must not catch `BaseException`.

    Call the decorated function once, on every rank, from the main thread. A script may have only
    one recoverable function.

    Args:
        function: The training function, when the decorator is used without parentheses.
        checkpoint_dir: The folder for checkpoints, as for `State`.
        save_every: The number of steps between checkpoints, as for `State`.
        keep: The number of checkpoints to keep, as for `State`.
        overhead: The largest fraction of training time that snapshots may take. Unlike in
            `State`, the default is `None`: every commit takes a snapshot, so a fault repeats at
            most one committed step.
        hyperparameters: `"new"` or `"saved"`, to choose between optimizer settings, as for `State`.
        reset: The objects that may start afresh on a different number of ranks, as for `State`.
        keep_every: The number of steps between checkpoints that are never deleted, as for `State`.

    Returns:
        A function that takes the remaining arguments of the training function, and returns the
        result of the call that completes.

    Raises:
        TypeError: An option was passed by position, or has the wrong type.
        ValueError: An option has an invalid value.
        RuntimeError: The script calls a recoverable function for the second time.
    """
    if function is not None and not callable(function):
        raise TypeError('recoverable takes keywords. Write recoverable(checkpoint_dir="...").')
    settings = Settings(
        checkpoint_dir, save_every, keep, overhead, hyperparameters, reset, keep_every
    )

    def decorate(function: Training[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            # Resolve the path now: the function may call `chdir`, and then be called again.
            folder = settings.folder
            fixed = replace(settings, checkpoint_dir=folder.path) if folder else settings
            return _run(lambda state: function(state, *args, **kwargs), fixed)

        return run

    return decorate if function is None else decorate(function)


def _run(function: Callable[[State], T], settings: Settings) -> T:
    groups = Groups()
    link = connect(groups)
    if link is None:
        with _state_for_one_call(settings, None) as state:
            result = function(state_with(state))
            state.finish()
            return result

    if next(_calls):
        link.close()
        raise RuntimeError(
            "a script may call one recoverable function, once: a newcomer would be in the first "
            "call while the survivors are in the second. Put all of the training into one."
        )
    _prepare_nccl(link)
    with contextlib.closing(link), groups.tracked():
        while True:
            with _state_for_one_call(settings, link) as state:
                link.on_abort = state.cut_off
                try:
                    with link.interruptible():
                        link.check()
                        result = function(state_with(state))
                        state.finish()
                        link.check()  # The function may have caught the abort and returned garbage.
                        return result
                except BaseException as error:
                    may_be_a_peers = link.is_aborted or isinstance(error, Exception)
                    if not (may_be_a_peers and link.survives(traceback.format_exc())):
                        raise
                result = None  # type: ignore[assignment]  # Drop references to the old groups.
                link.has_unwound()
            del state  # The state refers to the old model, whose GPU memory is to be freed now.
            groups.forget()
            link.park()


@contextlib.contextmanager
def _state_for_one_call(settings: Settings, link: Link | None) -> Iterator[Engine]:
    state = Engine(settings, is_recoverable=True, link=link)
    try:
        yield state
    except BaseException:
        state.abandon()
        raise
    state.release()


def _prepare_nccl(link: Link) -> None:
    if not (torch.distributed.is_nccl_available() and torch.cuda.device_count()):
        return
    # NCCL's watchdog imports this at its first error, which would delay an abort by seconds.
    importlib.import_module("torch._inductor")
    problems = [nccl.why_abort_is_unsafe(torch.cuda.nccl.version())]
    # With the watchdog's handling off, the agent ends the round when `get_error` shows a failure.
    # torch 2.6 has no such method, so there the watchdog must stay on.
    must_stay_on = nccl.hides_failures(torch.distributed)
    watchdog = {nccl.WATCHDOG: nccl.END_THE_PROCESS} if must_stay_on else {}
    defaults = ("1", nccl.default_error_handling(torch.distributed))  # torchrun's, and the agent's
    for name, wanted in (nccl.FOR_ABORT | watchdog).items():
        value = os.environ.get(name, wanted)
        if name == nccl.WATCHDOG and value in defaults and name not in link.given:
            value = wanted  # The value is only a default, not the user's choice.
        os.environ[name] = value
        if value != wanted:
            problems.append(f"{name} is {value}, and an abort needs {wanted}")
    worker_handle().enforces_timeouts = nccl.WATCHDOG not in link.given
    if os.environ["RANK"] == "0":
        for problem in filter(None, problems):
            notice(f"{problem}. Survivors may get new processes instead.")
