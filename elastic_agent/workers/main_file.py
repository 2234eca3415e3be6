"""Finds the file that a worker's Python will run, without running any of the user's code."""

import importlib.util
import os
from importlib.machinery import ModuleSpec, PathFinder

from torch.distributed.elastic.agent.server.api import WorkerSpec


def words_of(spec: WorkerSpec) -> list[str]:
    """Return the entrypoint's arguments, with the name of its type in place of an object."""
    return [str(a) if isinstance(a, str | int | float) else type(a).__name__ for a in spec.args]


def python_arguments(spec: WorkerSpec) -> list[str] | None:
    """Return the arguments from the script's name or `-m` on, or None if there is no script."""
    words = words_of(spec)
    if words[:1] == ["-u"]:
        return words[1:]
    return words if spec.get_entrypoint_name() == "run_script_path" else None


def find_top_level(module: str) -> ModuleSpec | None:
    """Find the first part of a dotted name, where `python -m` would."""
    top = module.partition(".")[0]
    if not top:
        return None
    local = PathFinder.find_spec(top, [os.getcwd()])
    # A folder without an __init__.py gives way to an installed package of the same name.
    return local if local and local.origin else importlib.util.find_spec(top) or local


def main_file(arguments: list[str]) -> str | None:
    """Return the file that Python runs, given the result of `python_arguments`. This blocks."""
    script, *rest = arguments
    if script != "-m":
        return os.path.join(script, "__main__.py") if os.path.isdir(script) else script
    module = rest[0] if rest else ""
    # Search each package by hand, because `importlib.util.find_spec` would import it.
    spec = find_top_level(module)
    for part in [*module.split(".")[1:], "__main__"]:
        if spec and spec.submodule_search_locations:
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec.origin if spec else None
