"""Has `open` and `inspect` show the kept copy of a file that has been edited."""

from __future__ import annotations

import _io
import builtins
import io
import os

from .kept import changed_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

    from .kept import KeptFiles


def compile_original(kept: KeptFiles, path: str, file: str) -> CodeType | None:
    """Return None unless it has been edited. `file` is the name by which the code knows itself."""
    if (source := kept.original(path)) is None:
        return None
    import linecache
    from importlib.util import decode_source

    # Triton and TorchScript compile the text that `inspect` finds here. With no time, it stays.
    linecache.cache[file] = len(source), None, decode_source(source).splitlines(True), file
    serve_files(kept)
    return compile(source, file, "exec", dont_inherit=True)


def serve_files(kept: KeptFiles) -> None:
    if not isinstance(builtins.open, _Open):
        opener = _Open(kept, builtins.open)
        for module in (builtins, io, _io):
            vars(module)["open"] = opener


class _Open:
    """A class, because a function would turn into a method where a script makes it an attribute."""

    def __init__(self, kept: KeptFiles, real: Any) -> None:
        self._kept, self._real = kept, real
        self._first_opened: dict[str, float] = {}  # when the file had last been changed by then
        self.__wrapped__, self.__name__, self.__qualname__ = real, "open", "open"
        self.__module__ = "io"

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = self._kept.path_of(file) if mode in ("r", "rb", "rt") else None
        if (
            path
            and self._is_as_at_first_use(path)
            and (copy := self._kept.original(path)) is not None
        ):
            kwargs["opener"] = lambda *_: _in_memory(copy)
        return self._real(file, mode, *args, **kwargs)

    def _is_as_at_first_use(self, path: str) -> bool:
        """A script that reads its configuration again and again still sees an edit."""
        if path not in self._kept.configuration:
            return True
        return self._first_opened.setdefault(path, changed := changed_at(path)) == changed


def _in_memory(content: bytes) -> int:
    descriptor = os.memfd_create("kept")
    os.pwrite(descriptor, content, 0)
    return descriptor
