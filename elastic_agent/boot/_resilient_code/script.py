"""Runs the kept copy of a main script that has been edited or deleted.

Python opens its script in C, where no hook reaches. But it first asks the path hooks whether that
name is an archive, and if one says so it calls `runpy._run_module_as_main` instead.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader

from .opening import compile_original, serve_files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .kept import KeptFiles


def serve_script(kept: KeptFiles) -> None:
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
            except BaseException as error:  # The traceback is to begin in the script.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        vars(runpy)["_run_module_as_main"] = run_script
        return run_script  # Any object will do.

    sys.path_hooks.insert(0, claim_script)
