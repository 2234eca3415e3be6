"""Notices when an import reads an attribute of a module that the user's code replaces.

Only torch's own imports are preloaded although the user's code has run before them. In a cold
worker such an import might get the replacement, so it must be left for each worker.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType

from .user_code import ANY_NAME, SourceFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

# Libraries read these to print, or to describe the program, and many scripts replace them.
_HARMLESS = {("sys", name) for name in ("argv", "excepthook", "path", "stderr", "stdout")}
# Modules that list all of torch's functions to recognize them later, and call none.
_CATALOGUES = ("torch._dynamo.trace_rules", "torch.overrides")


def found_in(sources: Iterable[bytes]) -> set[tuple[str, str]]:
    patches = set()
    for source in sources:
        with suppress(SyntaxError, ValueError):  # an extension module
            patches |= SourceFile(source).patches()
    return {patch for patch in patches - _HARMLESS if not patch[0].startswith(("?", "."))}


@contextmanager
def watched(patches: Iterable[tuple[str, str]], on_read: Callable[[str], None]) -> Iterator[None]:
    """Only modules that are loaded by now are watched, as no other can have been patched yet."""
    names: dict[str, set[str]] = {}
    for owner, name in patches:
        names.setdefault(owner, set()).add(name)
    with ExitStack() as undo:
        for owner in names:
            if isinstance(module := sys.modules.get(owner), ModuleType):
                plain = type(module)
                # torch's configuration modules refuse an ordinary assignment.
                watching = _watching(plain, owner, names[owner], on_read)
                ModuleType.__setattr__(module, "__class__", watching)
                undo.callback(ModuleType.__setattr__, module, "__class__", plain)
        yield


def _watching(plain: Any, owner: str, names: set[str], on_read: Callable[[str], None]) -> Any:
    def getattribute(module: ModuleType, name: str) -> Any:
        is_patched = name in names or (ANY_NAME in names and not name.startswith("__"))
        if is_patched and sys._getframe(1).f_globals.get("__name__") not in _CATALOGUES:
            on_read(f"{owner}.{name}")
        return plain.__getattribute__(module, name)

    return type(plain.__name__, (plain,), {"__getattribute__": getattribute})
