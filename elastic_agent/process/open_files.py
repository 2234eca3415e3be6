"""Raises the agent's limit on open files, while its children keep the original limit.

Any agent may have to host the store, with a connection from every rank, or be the arbiter, with one
to every agent. The usual soft limit of 1,024 would end a large job at that moment.
"""

import contextlib
import resource
from collections.abc import Iterator

_given: list[int] = []


@contextlib.contextmanager
def raised() -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    _given.append(soft)
    with contextlib.suppress(OSError, ValueError):  # A sandbox may not allow it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    finally:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_given.pop(), hard))


def given() -> int:
    """Return the soft limit that the agent was started with."""
    return _given[0] if _given else resource.getrlimit(resource.RLIMIT_NOFILE)[0]
