"""Detects an import that reads a module attribute which the user's code monkeypatches.

torch's submodules are preloaded even if the script imports them after its own code has run. In a
cold worker such an import would see the patch, so each worker must do that import itself.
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

# Many scripts replace these, and libraries read them only to print or to describe the program.
_HARMLESS = {("sys", name) for name in ("argv", "excepthook", "path", "stderr", "stdout")}
# These modules list all of torch's functions to recognize them later, and call none of them.
_CATALOGUES = ("torch._dynamo.trace_rules", "torch.overrides")


def found_in(sources: Iterable[bytes]) -> set[tuple[str, str]]:
    patches = set()
    for source in sources:
        with suppress(SyntaxError, ValueError):  # an extension module
            patches |= SourceFile(source).patches()
    return {patch for patch in patches - _HARMLESS if not patch[0].startswith(("?", "."))}


@contextmanager
def watched(patches: Iterable[tuple[str, str]], on_read: Callable[[str], None]) -> Iterator[None]:
    """Call `on_read` for each read of a patched attribute. Only a loaded module can be patched."""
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
