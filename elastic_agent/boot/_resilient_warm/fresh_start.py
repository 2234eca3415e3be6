"""Makes a forked worker look as if it had imported nothing yet.

The server's packages are hidden until the script imports them. That is the moment to check that it
has set up what the server expected, such as its variables. If not, the worker starts cold.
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
        # nanobind, which Triton uses, reports at exit every object that was not collected, and the
        # server has frozen them. To collect them takes about as long as in a cold worker.
        if any(meta.__module__ == "nanobind" for meta in type.__subclasses__(type)):
            atexit.register(gc.unfreeze)

    def hide(self) -> None:
        """Call this just before the first of the user's code."""
        self._initial, self._initial_path = os.environ.copy(), sys.path[:]
        self._hidden = {name: {} for stage in self._stages for name in stage.packages}
        for name in list(sys.modules):
            if (modules := self._hidden.get(name.partition(".")[0])) is not None:
                modules[name] = sys.modules.pop(name)
        self._packages = {name: modules[name] for name, modules in self._hidden.items()}
        sys.meta_path.insert(0, self)
        # The hidden packages' own exit hooks run after this one, and need to find their modules.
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
        if count:  # Otherwise its spec was found earlier, and it has been revealed since.
            self._advance(name, count)
        sys.modules[name] = self._packages[name]

    def _advance(self, name: str, count: int) -> None:
        """The script has come to the first `count` of the stages that are left."""
        due, later = self._stages[:count], self._stages[count:]
        # Once it has torch, a worker may have met its peers, and cannot begin again alone.
        may_start_cold = os.getpid() == self._pid and not self._has_torch
        if may_start_cold and (wrong := self._differences(due[-1])):
            self._start_cold(name, wrong)
        # Nothing tells when the script imports a submodule, which may refer to any package of its
        # stage or an earlier one. So later stages are revealed too, up to a package that the script
        # will import by name.
        awaited = {stage.package for stage in later if stage.package in stage.packages}
        awaited, env = awaited & self._direct, due[-1].env
        due += takewhile(lambda s: s.package not in awaited and s.env == env, later)
        self._has_torch |= any("torch" in stage.packages for stage in due)
        if self._has_torch:
            # torch has submodules in many stages, so only such packages themselves can still wait.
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
                if value is not None and os.environ.get(name) == untouched:  # The script's wins.
                    os.environ[name] = self._as_written[name] = value
        if not self._stages and self in sys.meta_path:
            # A new list, as an import may be going through the old one.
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
        print(
            f"[resilient] this worker starts again, cold: it has another {wrong[0]} than the "
            f"fork server had when it imported {package}.",
            file=sys.stderr,
            flush=True,
        )
        os.chdir(self._cwd)
        os.execve(sys.executable, sys.orig_argv, self._given | {VARIABLE: " ".join(wrong)})


class _RevealingLoader:
    """A loader that reveals a hidden package. Other attributes are those of the real loader."""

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
