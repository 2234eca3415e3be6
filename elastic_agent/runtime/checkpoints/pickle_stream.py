"""Writes a pickle piece by piece, for an object that is too large to be built in memory first.

The methods take and return code: pickle instructions that put one object on the loader's stack.
"""

import itertools
import pickle
import struct
from collections.abc import Callable

_PROTOCOL = 3  # Later protocols number the memo's slots implicitly, so pickles cannot be nested.
_FIRST_SLOT = 4096  # The slots below are for the pickles that `value` nests.


class PickleStream:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._slots = write, itertools.count(_FIRST_SLOT)
        write(pickle.PROTO + bytes([_PROTOCOL]))

    def keep(self, code: bytes) -> bytes:
        """Make the object once, and return short code that refers to it."""
        slot = struct.pack("<I", next(self._slots))
        self._write(code + pickle.LONG_BINPUT + slot + pickle.POP)
        return pickle.LONG_BINGET + slot

    def append(self, kept_list: bytes, item: bytes) -> None:
        self._write(kept_list + item + pickle.APPEND + pickle.POP)

    def set_item(self, kept_dict: bytes, key: bytes, item: bytes) -> None:
        self._write(kept_dict + key + item + pickle.SETITEM + pickle.POP)

    def finish(self, instance: bytes, **attributes: bytes) -> None:
        """End the pickle, whose result is `instance` with the attributes set."""
        items = b"".join(value(name) + code for name, code in attributes.items())
        self._write(instance + pickle.MARK + items + pickle.DICT + pickle.BUILD + pickle.STOP)


def value(small: object) -> bytes:
    return pickle.dumps(small, _PROTOCOL)[2:-1]


def integer(number: int) -> bytes:
    """A faster `value` for a 64-bit integer."""
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def call(function: bytes, *arguments: bytes) -> bytes:
    return b"".join((function, pickle.MARK, *arguments, pickle.TUPLE, pickle.REDUCE))
