"""Tells a damaged file from a failure to reach it, and retries failures that may be transient.

`os.path.exists`, `Path.glob` and fsspec's `isdir` answer "no" to any error, so that a failing disk
looks like an empty one. Code that decides what to restore or to delete uses these functions.
"""

import errno
import os
import pickle
import re
import struct
import time
import zipfile
import zlib
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

RETRY_FOR = 10.0  # seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0

ABSENT = (FileNotFoundError, NotADirectoryError)
# These errors need a person to act, so a retry within seconds is of no use.
_LASTING = {
    errno.EACCES,
    errno.EDQUOT,
    errno.EEXIST,
    errno.EFBIG,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}
# A damaged archive makes its reader seek to a negative offset, which is EINVAL.
_FROM_DAMAGE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL}
# What parsers raise for wrong bytes. The errors of a remote file system's client are not here.
_PARSE_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    ImportError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.PickleError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
# torch and Python report some out-of-memory errors as a plain `RuntimeError`.
_NO_MEMORY = re.compile(
    r"(?i)(can't|cannot|could not) allocate|(out of|not enough) memory|bad_alloc|start new thread"
)


def system_failure(error: BaseException) -> BaseException | None:
    """Return the disk or memory failure that `error` is or was caused by, if there is one."""
    if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
        return error
    may_hide_one = isinstance(error, RuntimeError | zipfile.BadZipFile)
    cause = error.__context__ if may_hide_one else error
    return cause if isinstance(cause, OSError | MemoryError) else None


def is_damage(error: BaseException) -> bool:
    """Whether an error in reading a checkpoint shows that a file is missing or has wrong bytes."""
    if failure := system_failure(error):
        return isinstance(failure, ABSENT) or getattr(failure, "errno", None) in _FROM_DAMAGE
    return isinstance(error, _PARSE_ERRORS)


def is_lasting(error: BaseException) -> bool:
    """Whether the file system has refused the request, as a full or read-only disk does."""
    return getattr(system_failure(error), "errno", None) in _LASTING


def retrying(work: Callable[[], T], seconds: float | None = None) -> T:
    """Repeat `work` while the disk or the memory fails, for `seconds` from the first failure."""
    deadline, pause = None, _FIRST_PAUSE
    while True:
        try:
            return work()
        except Exception as error:
            deadline = deadline or time.monotonic() + (RETRY_FOR if seconds is None else seconds)
            if not system_failure(error) or is_lasting(error) or time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def exists(path: str | os.PathLike[str]) -> bool:
    try:
        os.stat(path)
    except ABSENT:
        return False
    return True


def names_in(folder: str | os.PathLike[str]) -> list[str]:
    """List a folder. A folder that does not exist counts as empty."""
    try:
        return os.listdir(folder)
    except ABSENT:
        return []
