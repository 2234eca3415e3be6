"""Makes a worker run the user's files as the job first read them, even if they were edited since.

Nothing is copied to another path, so `__file__` and `sys.path` are as usual, and Python loads an
unchanged file in the ordinary way. The agent's side is `elastic_agent.code.exchange`.
"""

from __future__ import annotations

import _io
import builtins
import io
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader

from .kept import VARIABLE, KeptFiles, changed_at, is_installed, stamp

TYPE_CHECKING = False  # Every worker imports this module, and not every worker needs `typing`.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType
    from typing import Any


def install() -> bool:
    """Install the hooks. Return whether the worker's Python subprocesses need them too."""
    if not (where := os.environ.pop(VARIABLE, "")):
        return False
    try:
        kept = KeptFiles(where)
    except OSError as error:  # A wrapper has put this worker in another container.
        notice = __import__("_resilient_notice").notice
        notice(
            "warning: this worker cannot read the launched code, so it runs the current files: "
            f"{error}."
        )
        return False
    sys.addaudithook(kept.audit)
    serve_modules(kept)
    serve_script(kept)
    if kept.edited or (kept.configuration and not kept.is_first_round):
        serve_files(kept)
    if kept.edited:  # A spawned process, such as a data loader's, imports the script again.
        os.environ[VARIABLE] = where
    return bool(kept.edited)


def serve_modules(kept: KeptFiles) -> None:
    """Import the user's modules from their kept copies, if they have been edited or deleted."""
    get_code, create_module = SourceFileLoader.get_code, ExtensionFileLoader.create_module

    def get_kept_code(loader: Any, name: str) -> Any:
        file = loader.path
        # torch is skipped by name, as it may be built in a source tree.
        if is_installed(file) or name.partition(".")[0] == "torch":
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
        from importlib.util import spec_from_file_location  # Importing it in `find_spec` recurses.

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
                spec = ModuleSpec(name, None, is_package=True)  # a namespace package
                spec.submodule_search_locations = [stem]
                return spec
            if (found := PathFinder.find_spec(name, [folder])) and found.loader:
                return None  # An earlier folder has the module, as it had at the launch.
        return None


def serve_script(kept: KeptFiles) -> None:
    """Run the kept copy of a main script that has been edited or deleted.

    Python opens its script in C, where no hook reaches. But it first asks the path hooks whether
    the script is an archive, and if a hook says so, it calls `runpy._run_module_as_main` instead.
    """
    script = sys.argv[0]
    if (path := kept.path_of(script)) is None:
        if os.path.isfile(script):  # A wrapper has chosen it.
            kept.note_use(script, can_be_kept=True)
        return
    if kept.original(path) is None:
        return
    serve_files(kept)

    def claim_script(entry: str) -> Any:
        if os.path.realpath(entry) != path:
            raise ImportError
        import runpy

        run_module = vars(runpy)["_run_module_as_main"]

        def run_script(*_: object) -> None:
            vars(runpy)["_run_module_as_main"] = run_module
            sys.path_hooks.remove(claim_script)
            sys.path_importer_cache.pop(entry, None)
            sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(path)]
            main = vars(sys.modules["__main__"])
            main.update(__file__=entry, __cached__=None)
            main["__loader__"] = loader = SourceFileLoader("__main__", entry)
            code = compile_original(kept, path, entry)
            try:
                exec(code or loader.source_to_code(loader.get_data(entry), entry), main)
            except BaseException as error:  # Start the traceback in the script, not in this frame.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        vars(runpy)["_run_module_as_main"] = run_script
        return run_script  # Python only checks that the hook returns something.

    sys.path_hooks.insert(0, claim_script)


def compile_original(kept: KeptFiles, path: str, file: str) -> CodeType | None:
    """Compile the kept copy of `path` under the name `file`. Return None if it is not edited."""
    if (source := kept.original(path)) is None:
        return None
    import linecache
    from importlib.util import decode_source

    # Triton and TorchScript compile what `inspect` reads here. An entry without a time never
    # expires.
    linecache.cache[file] = len(source), None, decode_source(source).splitlines(True), file
    serve_files(kept)
    return compile(source, file, "exec", dont_inherit=True)


def serve_files(kept: KeptFiles) -> None:
    """Make `open` read the kept copy of a file that has been edited."""
    if not isinstance(builtins.open, _Open):
        opener = _Open(kept, builtins.open)
        for module in (builtins, io, _io):
            vars(module)["open"] = opener


class _Open:
    """Replaces `open`. A function would not do: as a class attribute, it would become a method."""

    def __init__(self, kept: KeptFiles, real: Any) -> None:
        self._kept, self._real = kept, real
        self._first_opened: dict[str, float] = {}  # each file's ctime when it was first opened
        self.__wrapped__, self.__name__, self.__qualname__ = real, "open", "open"
        self.__module__ = "io"

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = self._kept.path_of(file) if mode in ("r", "rb", "rt") else None
        copy = self._kept.original(path) if path and self._may_hide_edits(path) else None
        if copy is not None:
            kwargs["opener"] = lambda *_: _in_memory(copy)
        return self._real(file, mode, *args, **kwargs)

    def _may_hide_edits(self, path: str) -> bool:
        """A script that reloads its configuration while it runs must still see new edits."""
        if path not in self._kept.configuration:
            return True
        return self._first_opened.setdefault(path, changed := changed_at(path)) == changed


def _in_memory(content: bytes) -> int:
    descriptor = os.memfd_create("kept")
    os.pwrite(descriptor, content, 0)
    return descriptor
