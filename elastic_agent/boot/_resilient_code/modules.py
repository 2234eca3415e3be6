"""Imports the user's modules from their kept copies, if they have been edited or deleted."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader

from .kept import is_installed, stamp
from .opening import compile_original

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .kept import KeptFiles


def serve_modules(kept: KeptFiles) -> None:
    get_code, create_module = SourceFileLoader.get_code, ExtensionFileLoader.create_module

    def get_kept_code(loader: Any, name: str) -> Any:
        file = loader.path
        if is_installed(file) or name.partition(".")[0] == "torch":  # It may be built in place.
            return get_code(loader, name)
        if stamp(file) in kept.unedited:
            return get_code(loader, name)
        if (path := kept.path_of(file)) is None:
            kept.note_use(file, can_be_kept=True)
        elif code := compile_original(kept, path, file):
            return code
        return get_code(loader, name)

    def create_noted_module(loader: Any, spec: ModuleSpec) -> Any:
        kept.note_use(loader.path, can_be_kept=False)
        return create_module(loader, spec)

    SourceFileLoader.get_code = get_kept_code  # type: ignore[method-assign, assignment]
    ExtensionFileLoader.create_module = create_noted_module  # type: ignore[method-assign, assignment]
    if deleted := {path for path in kept.edited if not os.path.exists(path)}:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _DeletedModules(deleted))


class _DeletedModules:
    def __init__(self, paths: set[str]) -> None:
        from importlib.util import spec_from_file_location  # `find_spec` would be asked for it.

        self._paths, self._spec_for = paths, spec_from_file_location

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        for folder in map(str, sys.path if path is None else path):
            stem = os.path.join(folder, name.rpartition(".")[2])
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if os.path.realpath(file) in self._paths:
                    return self._spec_for(name, os.path.abspath(file))
            inside = os.path.join(os.path.realpath(stem), "")
            if not os.path.isdir(stem) and any(one.startswith(inside) for one in self._paths):
                spec = ModuleSpec(name, None, is_package=True)  # It had no `__init__.py`.
                spec.submodule_search_locations = [stem]
                return spec
            if (found := PathFinder.find_spec(name, [folder])) and found.loader:
                return None  # An earlier folder has the module, as it had at the launch.
        return None
