"""Pure: whether a worker's error may be due to an outage, as of a file system or a server."""

import errno
import os
import re

from rendezvous.core.blame import may_be_everywhere
from rendezvous.records.faults import Fault

_OUTAGE_ERRNOS = (
    errno.EIO,
    errno.ESTALE,
    errno.ENOTCONN,
    errno.ESHUTDOWN,
    errno.ENODEV,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ETIMEDOUT,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
)
_SIGNS = (
    *(re.escape(os.strerror(number)) for number in _OUTAGE_ERRNOS),
    *(rf"\[Errno {number}\]" for number in _OUTAGE_ERRNOS),
    r"Remote I/O error",
    r"Temporary failure in name resolution",
    # The exceptions of Python and of HTTP clients.
    r"^[\w.]*(Connect(ion)?\w*Error|TimeoutError|(Read|Connect)Timeout)\b",
    # A server that is down or overloaded.
    r"Service ?Unavailable|Bad Gateway|Gateway Time-?out|Too Many Requests|\(SlowDown\)",
    r"Internal Server Error|\b5[0-9][0-9] Server Error",
    # NVIDIA's fabric manager has not started yet, as after a reboot.
    r"system not yet initialized",
)
_SIGN = re.compile("|".join(_SIGNS), re.MULTILINE)


def is_possible(cause: Fault) -> bool:
    """Whether the error is a likely outage, or any other OSError, as for a missing file."""
    is_os_error = cause.user_code and not cause.mistake
    return is_likely(cause) or (_is_own_error(cause) and is_os_error)


def is_likely(cause: Fault) -> bool:
    """Whether the error says that a file system or a server is out of service."""
    messages = [cause.error]
    if cause.user_code and not cause.mistake:
        # A library may have wrapped the OSError. A traceback's indented lines are source code.
        messages += [line for line in cause.detail.splitlines() if not line.startswith(" ")]
    return _is_own_error(cause) and any(map(_SIGN.search, messages))


def _is_own_error(cause: Fault) -> bool:
    """Whether an outage could explain the error. Link tests handle errors between ranks."""
    return may_be_everywhere(cause) and not cause.network
