"""Makes a forked worker look as if it had imported nothing yet.

The server's packages are hidden until the script imports them. That is the moment to check that
its variables are those under which the server did so. If they are not, the worker starts cold.
"""

from __future__ import annotations

import atexit
import copy
import os
import sys
from importlib.machinery import ModuleSpec

from .recorder import VARIABLE, changes, is_native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from .preload import Preloader, Stage


class FreshStart:
    def __init__(self, preloader: Preloader) -> None:
        self.steps = preloader.steps
        self._stages, self._read = list(preloader.stages), preloader.read
        self._written = {name for stage in self._stages for name in stage.written}
        self._pid, self._cwd, self._given = os.getpid(), os.getcwd(), os.environ.copy()
        self._initial: dict[str, str] = {}
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self._packages: dict[str, ModuleType] = {}
        _reseed()

    def hide(self) -> None:
        """Call this just before the first of the user's code."""
        self._initial = os.environ.copy()
        self._hidden = {name: {} for stage in self._stages for name in stage.packages}
        for name in list(sys.modules):
            if (modules := self._hidden.get(name.partition(".")[0])) is not None:
                modules[name] = sys.modules.pop(name)
        self._packages = {name: modules[name] for name, modules in self._hidden.items()}
        sys.meta_path.insert(0, self)
        # The hidden packages' own exit hooks run after this one, and need to find their modules.
        atexit.register(self._reveal, len(self._stages))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = self._hidden.get(name, {}).get(name)
        if module is None:
            return None
        spec = copy.copy(getattr(module, "__spec__", None)) or ModuleSpec(name, None)
        vars(spec).update(name=name, loader=_Revealing(self, spec.loader))
        return spec

    def on_import(self, name: str) -> None:
        count = next((i for i, stage in enumerate(self._stages, 1) if name in stage.packages), 0)
        if not count:  # Its spec was found earlier, and it has been revealed since.
            sys.modules[name] = self._packages[name]
            return
        if os.getpid() == self._pid and (wrong := self._differences(self._stages[count - 1])):
            self._start_cold(name, wrong)
        has_torch = any("torch" in stage.packages for stage in self._stages[:count])
        # Some of torch's modules were loaded in later stages, and refer to those stages' packages.
        self._reveal(len(self._stages) if has_torch else count)

    def _reveal(self, count: int) -> None:
        for stage in self._stages[:count]:
            for name in stage.packages:
                sys.modules.update(self._hidden.pop(name))
            for name, value in stage.written.items():
                if value is not None and os.environ.get(name) == self._initial.get(name):
                    os.environ[name] = value
        del self._stages[:count]
        if not self._stages and self in sys.meta_path:
            # A new list, as an import may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _differences(self, stage: Stage) -> list[str]:
        actual = changes(self._initial)
        return sorted(
            name
            for name in {*actual, *stage.env} - self._written
            if (name in self._read or is_native(name))
            and os.environ.get(name) != stage.env.get(name, self._initial.get(name))
        )

    def _start_cold(self, package: str, wrong: list[str]) -> None:
        print(
            f"[resilient] this worker starts again, cold: it has another {wrong[0]} than the "
            f"fork server had when it imported {package}.",
            file=sys.stderr,
            flush=True,
        )
        os.chdir(self._cwd)
        os.execve(sys.executable, sys.orig_argv, self._given | {VARIABLE: " ".join(wrong)})


class _Revealing:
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
