"""Makes this process's accesses to one folder fail, at the level of Python's own file functions."""

import builtins
import contextlib
import errno
import io
import os
from types import SimpleNamespace
from unittest import mock

from elastic_agent.runtime.checkpoints import access

_FUNCTIONS = [(builtins, "open"), (io, "open")] + [
    (os, name) for name in ("stat", "listdir", "scandir", "mkdir", "rename", "replace")
]


@contextlib.contextmanager
def failing(folder, fails, error=None, retry_for=10.0):
    """`fails(number, path)` says whether an access fails. Yield what counts the failures.

    The claim's own file is left out, as a thread rewrites it at its own pace.
    """
    seen = SimpleNamespace(accesses=0, failures=0)

    def wrap(real):
        def function(path=".", *args, **kwargs):
            name = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
            if name.startswith(str(folder)) and not name.endswith("_worker"):
                seen.accesses += 1
                if fails(seen.accesses, name):
                    seen.failures += 1
                    raise error or OSError(errno.ESTALE, os.strerror(errno.ESTALE), name)
            return real(path, *args, **kwargs)

        return function

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(access, RETRY_FOR=retry_for, _FIRST_PAUSE=0.001))
        for module, name in _FUNCTIONS:
            stack.enter_context(mock.patch.object(module, name, wrap(getattr(module, name))))
        yield seen


def each_access_failing(folder, work, *, for_good=False):
    """Yield the outcome of `work` with its first access failing, then its second, and so on."""
    for place in range(1, 10**4):

        def fails(number, _, place=place):
            return number >= place if for_good else number == place

        with failing(folder, fails, retry_for=0 if for_good else 10) as seen:
            try:
                outcome = work()
            except Exception as error:
                outcome = error
        if not seen.failures:
            assert place > 1
            return
        yield outcome
