"""Makes a forked worker look as if it had imported nothing yet.

Each preloaded package is hidden until the script imports it. At that import, the script's variables
and `sys.path` must be what the server expected. If not, the worker starts again, cold.
"""

from __future__ import annotations

import atexit
import copy
import gc
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile

from .recorder import VARIABLE, added_to, changes, file_of, is_native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from .preload import Preloader, Stage


class FreshStart:
    def __init__(self, preloader: Preloader) -> None:
        self.recipe = preloader.recipe
        self._direct = set(self.recipe["direct"])
        self._stages, self._read = list(preloader.stages), preloader.read
        self._written = {name for stage in self._stages for name in stage.written}
        self._pid, self._cwd, self._given = os.getpid(), os.getcwd(), os.environ.copy()
        self._initial: dict[str, str] = {}
        self._as_written: dict[str, str] = {}
        self._initial_path: list[str] = []
        self._has_torch = False
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self._packages: dict[str, ModuleType] = {}
        for stage in reversed(self._stages):
            stage.additions.remove()
        _reseed()
        # At exit, nanobind (used by Triton) reports every uncollected object as a leak, and the
        # server has frozen its objects. Collecting them takes about as long as in a cold worker.
        if any(meta.__module__ == "nanobind" for meta in type.__subclasses__(type)):
            atexit.register(gc.unfreeze)

    def hide(self) -> None:
        """Hide the preloaded packages. Call this just before the user's code starts."""
        self._initial, self._initial_path = os.environ.copy(), sys.path[:]
        self._hidden = {name: {} for stage in self._stages for name in stage.packages}
        for name in list(sys.modules):
            if (modules := self._hidden.get(name.partition(".")[0])) is not None:
                modules[name] = sys.modules.pop(name)
        self._packages = {name: modules[name] for name, modules in self._hidden.items()}
        sys.meta_path.insert(0, self)
        # Exit hooks of hidden packages run after this one, and must find their modules.
        atexit.register(lambda: self._show(set(self._hidden)))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = self._hidden.get(name, {}).get(name)
        if module is None:
            return None
        spec = copy.copy(getattr(module, "__spec__", None)) or ModuleSpec(name, None)
        vars(spec).update(name=name, loader=_RevealingLoader(self, spec.loader))
        return spec

    def on_import(self, name: str) -> None:
        count = next((i for i, stage in enumerate(self._stages, 1) if name in stage.packages), 0)
        if count:  # If 0, the package was revealed between `find_spec` and this call.
            self._advance(name, count)
        sys.modules[name] = self._packages[name]

    def _advance(self, name: str, count: int) -> None:
        """Reveal the first `count` remaining stages, as the script is now importing `name`."""
        due, later = self._stages[:count], self._stages[count:]
        # A worker that has imported torch may have connected to its peers, so cannot restart alone.
        may_start_cold = os.getpid() == self._pid and not self._has_torch
        if may_start_cold and (wrong := self._differences(due[-1])):
            self._start_cold(name, wrong)
        # We cannot see when the script imports a submodule, which may refer to any package of its
        # own or an earlier stage. So reveal later stages too, up to the next package that the
        # script will import by name.
        awaited = {stage.package for stage in later if stage.package in stage.packages}
        awaited, env = awaited & self._direct, due[-1].env
        due += takewhile(lambda s: s.package not in awaited and s.env == env, later)
        self._has_torch |= any("torch" in stage.packages for stage in due)
        if self._has_torch:
            # torch's submodules are spread over many stages, so only awaited packages stay hidden.
            due += [s for s in self._stages[len(due) :] if s.package not in awaited]
            self._show(self._hidden.keys() - awaited)
        self._reveal(due)

    def _reveal(self, stages: list[Stage]) -> None:
        self._stages = [stage for stage in self._stages if stage not in stages]
        for stage in stages:
            self._show(stage.packages)
            stage.additions.add()
            for name, value in stage.written.items():
                untouched = self._as_written.get(name, self._initial.get(name))
                # A value that the script set stays.
                if value is not None and os.environ.get(name) == untouched:
                    os.environ[name] = self._as_written[name] = value
        if not self._stages and self in sys.meta_path:
            # Make a new list, as an import may be iterating over the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _show(self, packages: set[str]) -> None:
        for name in packages:
            sys.modules.update(self._hidden.pop(name, {}))

    def _differences(self, stage: Stage) -> list[str]:
        variables = sorted(
            name
            for name in {*changes(self._initial), *stage.env} - self._written
            if (name in self._read or is_native(name))
            and os.environ.get(name) != stage.env.get(name, self._initial.get(name))
        )
        front, _ = added_to(self._initial_path, sys.path)
        is_shadowed = any(self._is_shadowed(name, front) for name in stage.packages)
        return [*variables, *(["sys.path"] if is_shadowed else [])]

    def _is_shadowed(self, package: str, folders: list[str]) -> bool:
        spec = PathFinder.find_spec(package, folders)
        return bool(spec and spec.origin and spec.origin != file_of(self._packages[package]))

    def _start_cold(self, package: str, wrong: list[str]) -> None:
        __import__("_resilient_notice").notice(
            f"this worker restarts cold, because its {wrong[0]} differs from what the "
            f"fork server had when it imported {package}."
        )
        os.chdir(self._cwd)
        os.execve(sys.executable, sys.orig_argv, self._given | {VARIABLE: " ".join(wrong)})


class _RevealingLoader:
    """A loader that reveals a hidden package. Other attributes come from the real loader."""

    def __init__(self, fresh_start: FreshStart, real: object) -> None:
        self._fresh_start, self._real = fresh_start, real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        self._fresh_start.on_import(stand_in.__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _reseed() -> None:
    """Give this worker random state of its own. After a fork, Python reseeds only `random`."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if multiprocessing := sys.modules.get("multiprocessing"):
        multiprocessing.current_process().authkey = os.urandom(32)
