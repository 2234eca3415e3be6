"""Finds the user's modules that a script imports, directly or not, without running any code."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from elastic_agent.boot._resilient_code.kept import is_installed, on_disk

# A regex, because `ast` takes seconds on a large project, and fails on a file with a syntax error.
_IMPORT = re.compile(
    r"\n[ \t]*(?:from +(?P<dots>\.*)(?P<base>[\w.]*) +)?import +(?P<names>\([^)]*\)|.*)"
)


def read_with_imports(scripts: Iterable[str], folders: list[str]) -> dict[str, bytes]:
    """Read the scripts and the modules that they import from `folders`. Return contents by path."""
    waiting, names_in = list(scripts), functools.cache(_names_in)
    found: dict[str, bytes] = {}
    while waiting:
        path = waiting.pop()
        if path in found or is_installed(path) or not os.path.isfile(path):
            continue
        if (content := on_disk(path)) is not None:
            found[path] = content
            for start, module in _imports(content.decode(errors="replace"), path, folders):
                waiting += _files_of(module, start, names_in)
    return found


def _imports(text: str, path: str, folders: list[str]) -> Iterator[tuple[str, str]]:
    """Yield (a folder to search, a dotted name) for each imported name that may be a module."""
    for match in _IMPORT.finditer(f"\n{text}"):
        starts = [os.path.normpath(path + "/.." * len(match["dots"]))] if match["dots"] else folders
        for name in re.findall(r"[\w.]+", match["names"]) or [""]:
            yield from ((start, f"{match['base'] or ''}.{name}") for start in starts)


def _files_of(module: str, folder: str, names_in: Callable[[str], set[str]]) -> Iterator[str]:
    for part in filter(None, module.split(".")):
        if f"{part}.py" in names_in(folder):
            yield f"{folder}/{part}.py"
        if part not in names_in(folder):
            return
        folder = f"{folder}/{part}"
        yield f"{folder}/__init__.py"


def _names_in(folder: str) -> set[str]:
    with suppress(OSError):
        return set(os.listdir(folder))
    return set()
