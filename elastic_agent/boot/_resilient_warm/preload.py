"""Does a recipe's imports in the fork server, and finds the modules that cannot be preloaded.

A module is *tainted*, and left for each worker to import, if its import:

- reads a variable that differs between workers, starts a thread, initializes CUDA, or fails;
- loads the user's own code, or another tainted module;
- comes after the top of the program (see `recorder`), and reads what the user's code patches, or
  sets up the root logger or a standard stream.
"""

from __future__ import annotations

import gc
import importlib
import logging
import os
import sys
import threading
import warnings
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder

from . import cuda, patches
from .recorder import added_to, changes, is_native, own_modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

# With this, `torch.cuda.is_available()` does not make CUDA unusable in every fork.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_INITIALIZES_CUDA = "initializes CUDA, which does not survive a fork"
# An unusual number, so that we can tell whether a module has set a threshold of its own.
_ALLOCATIONS_PER_COLLECTION = 50_021
_LISTS = ((sys, "path"), (warnings, "filters"))


class ColdError(Exception):
    """No worker can be forked from this server."""


class RestartServer(Exception):
    """The server must start again with `recipe`, because Python cannot unload a module."""

    def __init__(self, why: str, recipe: dict[str, Any]) -> None:
        super().__init__(why)
        self.recipe = recipe


class _RefusingLoader:
    """Refuses to load a module that would initialize CUDA. `find_spec` on it still succeeds."""

    def __init__(self, on_load: Callable[[], None]) -> None:
        self._on_load = on_load

    def create_module(self, spec: ModuleSpec) -> None:
        self._on_load()
        raise ImportError(f"{spec.name} is left for the workers to import")

    def exec_module(self, module: object) -> None:
        raise AssertionError("no module has been created")


class Additions:
    """What a preloaded import adds to `sys.path`, the warning filters and the log handlers.

    A script may set those up before it imports torch, and the order matters. So a forked worker
    begins without the additions, and gets them when the script reaches that import.
    """

    def __init__(self) -> None:
        """Create this before the import, and call `note` after it."""
        self._before = [list(getattr(*place)) for place in _LISTS]
        self._handlers = _stream_handlers()

    def note(self) -> None:
        after = (getattr(*place) for place in _LISTS)
        self._added = list(map(added_to, self._before, after))
        self._handlers = _stream_handlers() - self._handlers

    def remove(self) -> None:
        for place, (front, back) in zip(_LISTS, self._added, strict=True):
            getattr(*place)[:] = [item for item in getattr(*place) if item not in (*front, *back)]

    def add(self) -> None:
        for place, (front, back) in zip(_LISTS, self._added, strict=True):
            rest = [item for item in getattr(*place) if item not in front]
            getattr(*place)[:] = [*front, *rest, *(item for item in back if item not in rest)]
        with warnings.catch_warnings():  # Invalidates the cached decisions of the old filters.
            pass
        for handler in self._handlers:
            handler.stream = sys.stderr


class Stage:
    """One preloaded import: the packages that it loaded, and its side effects."""

    def __init__(self, name: str, env: dict[str, str | None]) -> None:
        self.package = name.partition(".")[0]
        self.env = env  # the variables that the script should have changed before this import
        self.additions = Additions()
        self.packages: set[str] = set()
        self.written: dict[str, str | None] = {}  # the variables that the import itself set


class Preloader:
    def __init__(self) -> None:
        self.recipe: dict[str, Any] = {}
        self.stages: list[Stage] = []
        self.read: set[str] = set()  # the variables that the imports have read
        self.skipped: dict[str, str] = {}  # the modules left for each worker, with the reason
        self._base = os.environ.copy()
        self._own_at_start = set(own_modules())
        self._varying: set[str] = set()
        self._own: set[str] = set()
        self._patches: set[tuple[str, str]] = set()
        self._tainted: dict[str, str] = {}

    def load(self, recipe: dict[str, Any]) -> None:
        """Do the imports. Raises `RestartServer` if some are tainted, or `ColdError`."""
        self.recipe, self._own = recipe, set(recipe["own"])
        self.skipped |= recipe.get("skipped", {})
        self._varying = {*recipe["varying"], *recipe["per_worker"]}
        if native := sorted(filter(is_native, recipe["varying"])):
            raise ColdError(f"workers differ in {native[0]}, which is read when torch is imported")
        self._find_patches()
        script = sys.argv[0]
        script_folder = os.getcwd() if script == "-m" else os.path.dirname(os.path.realpath(script))
        sys.path.insert(0, script_folder)
        sys.meta_path.insert(0, self)
        seeks_cuda = recipe.get("seeks_cuda", False)
        cuda_watch = cuda.watched(lambda frame: self._taint(_INITIALIZES_CUDA, frame))
        try:
            with _less_frequent_gc(), cuda_watch if seeks_cuda else nullcontext():
                for step in recipe["steps"]:
                    if missing := [name for name in step["modules"] if name not in sys.modules]:
                        with _on_the_path(*step["path"]):
                            self._import_step(step, missing)
        finally:
            sys.meta_path.remove(self)
            sys.path.remove(script_folder)
        if "torch" in self._tainted:
            raise ColdError(self._tainted["torch"])
        if self._tainted:
            again = recipe | {"skipped": self.skipped | self._tainted, "seeks_cuda": False}
            raise RestartServer(next(iter(self._tainted.values())), again)
        if strays := sorted(set(own_modules()) - self._own_at_start):
            raise ColdError(f"an installed module imports {strays[0]}, which is not installed")
        if cuda.is_unusable_in_a_fork():
            why = f"an import {_INITIALIZES_CUDA}"
            if seeks_cuda:
                raise ColdError(why)
            raise RestartServer(why, recipe | {"skipped": self.skipped, "seeks_cuda": True})

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name in self._own:
            self._taint(f"imports {name}, which is the user's own")
        # Refuse a known offender: with CUDA initialized, each pass could find only one importer.
        why = self.skipped.get(name, "")
        if why.endswith(_INITIALIZES_CUDA) and (spec := PathFinder.find_spec(name, path)):
            importers = _being_imported(sys._getframe())
            vars(spec)["loader"] = _RefusingLoader(lambda: self._taint_all(importers, why))
            return spec
        return None

    def _find_patches(self) -> None:
        sources = (text.encode("latin-1") for text in self.recipe["texts"])
        known, self._patches = self._patches, patches.found_in(sources)
        if self.stages and self._patches - known:
            raise RestartServer("the user's code has more patches", self.recipe)

    def _on_patched(self, attribute: str) -> None:
        self._taint(f"reads {attribute}, which the user's code replaces")

    def _import_step(self, step: dict[str, Any], names: list[str]) -> None:
        written = {k: v for stage in self.stages for k, v in stage.written.items()}
        wanted = {_NVML_CHECK: "1"} | self._base | written | step["env"]
        os.environ.clear()
        os.environ.update(
            {k: v for k, v in wanted.items() if v is not None and k not in self._varying}
        )
        plain = type(os.environ)
        os.environ.__class__ = self._watching(plain)
        try:
            for name in names:
                if name not in sys.modules and not self._is_skipped(name):
                    self.stages.append(self._import_stage(name, step))
        finally:
            os.environ.__class__ = plain

    def _is_skipped(self, name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[:end]) in self.skipped for end in range(1, len(parts) + 1))

    def _import_stage(self, name: str, step: dict[str, Any]) -> Stage:
        stage, before, loaded = Stage(name, step["env"]), os.environ.copy(), _packages()
        output = _output_state()
        with patches.watched(self._patches if step["is_late"] else (), self._on_patched):
            self._import(name)
        if step["is_late"] and _output_state() != output:
            self._tainted.setdefault(name, f"importing {name} sets up logging or a standard stream")
        stage.additions.note()
        stage.packages, stage.written = _packages() - loaded, changes(before)
        return stage

    def _import(self, name: str) -> None:
        threads = threading.active_count()
        try:
            importlib.import_module(name)
        except ImportError:
            pass  # The module was made at run time, or is on a path that the script adds.
        except BaseException as error:
            self._tainted.setdefault(name, f"importing {name} raises {error!r:.200}")
        if threading.active_count() > threads:
            self._tainted.setdefault(name, f"importing {name} starts a thread")

    def _watching(self, plain: Any) -> Any:
        def getitem(environ: Any, name: str) -> Any:
            caller = sys._getframe(1)
            # A module that copies the whole environment does not depend on each variable.
            if caller.f_code.co_name != "__iter__":
                self.read.add(name)
                if name in self._varying:
                    self._taint(f"reads {name}, which differs between workers")
            return plain.__getitem__(environ, name)

        def copy(environ: Any) -> dict[str, str]:
            return dict(environ.items())

        return type(plain.__name__, (plain,), {"__getitem__": getitem, "copy": copy})

    def _taint(self, what: str, frame: FrameType | None = None) -> None:
        """Taint every module that is being imported, because of what the innermost one does."""
        if names := _being_imported(frame or sys._getframe()):
            self._taint_all(names, f"{names[0]} {what}")

    def _taint_all(self, names: list[str], why: str) -> None:
        for name in names:
            self._tainted.setdefault(name, why)


def _being_imported(frame: FrameType | None) -> list[str]:
    """List the modules whose import has led to `frame`, the innermost first."""
    names = []
    while frame and frame.f_code is not Preloader._import.__code__:
        if frame.f_code.co_name == "<module>" and "__name__" in frame.f_globals:
            names.append(frame.f_globals["__name__"])
        frame = frame.f_back
    return [*names, *([frame.f_locals["name"]] if frame else [])]


def _stream_handlers() -> set[logging.StreamHandler]:  # type: ignore[type-arg]
    """Return the handlers of named loggers that write to the original stderr."""
    loggers = logging.root.manager.loggerDict.values()
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return {handler for handler in handlers if vars(handler).get("stream") is sys.__stderr__}


def _output_state() -> list[object]:
    return [logging.root.level, *logging.root.handlers, sys.stdout, sys.stderr]


@contextmanager
def _on_the_path(front: list[str], back: list[str]) -> Iterator[None]:
    """Add the script's entries to `sys.path` for the block. Entries that are there already stay."""
    front, back = ([entry for entry in part if entry not in sys.path] for part in (front, back))
    sys.path[:] = [*front, *sys.path, *back]
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in (*front, *back)]


@contextmanager
def _less_frequent_gc() -> Iterator[None]:
    """Collect garbage less often: the collector takes a quarter of torch's import time."""
    usual = gc.get_threshold()[0]
    gc.set_threshold(usual and _ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _ALLOCATIONS_PER_COLLECTION:  # A module's own choice stays.
            gc.set_threshold(usual)


def _packages() -> set[str]:
    top_level = {name for name in sys.modules if "." not in name}
    return top_level - sys.stdlib_module_names - {"__mp_main__"}
