"""Patches a module when the program imports it, as the program may want to configure it first."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # every worker imports this, and not every worker imports `typing`
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def after_import(name: str, attribute: str, wrap: Callable[[Any], Any]) -> None:
    """Replace a module's `attribute` by `wrap(attribute)`, if the module has that attribute."""

    def patch(module: ModuleType) -> None:
        if hasattr(module, attribute):
            setattr(module, attribute, wrap(getattr(module, attribute)))

    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, patch))


class _ImportHook:
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._patch_after(spec.loader)
                return spec
        return None

    def _patch_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._patch(module)

        loader.exec_module = exec_module
