"""Records the *recipe*: the imports of this worker that a fork server may preload, in order.

The recipe has every import at the *top* of the program, which ends at the user's first statement
that could affect an import. After the top, it has only imports of torch and the standard library.
The user's own modules are listed separately, and every worker loads them itself.
"""

from __future__ import annotations

import functools
import math
import os
import site
import sys

from .user_code import SourceFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

VARIABLE = "TORCHRUN_RESILIENT_RECORD"  # lists the variables that made a warm worker go cold

# Variables that native libraries may read as they are loaded, which Python cannot observe.
_NATIVE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "NPY_", "DNNL_", "ONEDNN_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "ARROW_", "GRPC_", "TF_", "RAYON_"),
)

# Packages that are preloaded wherever they are imported. torch imports sympy and triton on demand.
_ALWAYS_PRELOADED = {"torch", "sympy", "triton", "elastic_agent", *sys.stdlib_module_names}
_IMPORTS_A_FRAMEWORK = "elastic_agent.runtime.frameworks.hugging_face"

# Folders count as installed by their name. Being added by a .pth file says nothing: that is how a
# venv includes another's packages, but also how an editable install includes the user's code.
_LIBRARY_NAMES = ("site-packages", "dist-packages", "lib-dynload")

_BOOT = os.path.dirname(os.path.dirname(__file__))

recorder: Recorder | None = None


def is_native(variable: str) -> bool:
    return variable.startswith(_NATIVE)


def install(earlier: dict[str, Any]) -> None:
    """Start recording. A warm worker extends `earlier`, the recipe of its fork server."""
    global recorder
    if VARIABLE in os.environ:
        recorder = Recorder(earlier, os.environ.pop(VARIABLE).split())
        sys.meta_path.insert(0, recorder)


def changes(before: dict[str, str]) -> dict[str, str | None]:
    now = os.environ.copy()
    names = sorted({*before, *now})
    return {name: now.get(name) for name in names if before.get(name) != now.get(name)}


def added_to(before: list[Any], after: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the new items of a list: those in front of all old items, and the others."""
    first = next((index for index, item in enumerate(after) if item in before), 0)
    return after[:first], [item for item in after[first:] if item not in before]


def libraries() -> list[str]:
    """List the folders whose modules count as installed."""
    torch = file_of(sys.modules.get("torch"))  # even if it was built in place
    stdlib = os.path.dirname(os.__file__)
    ours = os.path.dirname(_BOOT)  # even if it is installed as editable
    folders = [stdlib, ours, *site.getsitepackages(), site.getusersitepackages()]
    return [
        *folders,
        *(p for p in map(str, sys.path) if os.path.basename(p.rstrip("/")) in _LIBRARY_NAMES),
        *([os.path.dirname(torch)] if torch else []),
    ]


def file_of(module: object) -> str | None:
    """Return a module's path, without `getattr`, which would make a lazy module import more."""
    try:
        names = object.__getattribute__(module, "__dict__")
        path = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    except Exception:
        return None
    return path if isinstance(path, str) and os.path.isabs(path) else None


def own_modules() -> dict[str, str]:
    """Map each of the user's loaded modules to its file."""
    is_own = _own_code_test()
    files = ((name, file_of(module)) for name, module in sys.modules.copy().items())
    return {name: path for name, path in files if path and is_own(name, path)}


def _own_code_test() -> Callable[[str, str], bool]:
    """Return `is_own(name, file)`. With `-m pkg.train`, `pkg` is the user's even if installed."""
    prefixes = (*_library_prefixes(), _BOOT)
    package = sys.orig_argv[3].partition(".")[0] if sys.orig_argv[2:3] == ["-m"] else None
    return lambda name, path: (
        not path.startswith(prefixes) or name.partition(".")[0] in (package, "__main__")
    )


class Recorder:
    def __init__(self, earlier: dict[str, Any], diverged: list[str]) -> None:
        self._steps: list[dict[str, Any]] = earlier.get("steps", [])
        self._end_of_top: str = earlier.get("end_of_top", "")
        self._left_out: list[str] = list(earlier.get("left_out", ()))
        # The result of `_first_effect` for each of the user's files.
        self._first_effects: dict[str, float] = {}
        self._direct: list[str] = earlier.get("direct", [])
        self._diverged = diverged
        self._noted = {name for step in self._steps for name in step["modules"]}
        self._noted.update(self._left_out)
        self._initial, self._initial_path = os.environ.copy(), sys.path[:]
        self._last_seen: object = None
        self._last_position: object = None

    def take_as_given(self, variables: dict[str, str]) -> None:
        """Note the agent's variables for a new round, so they do not count as the script's."""
        self._initial |= variables

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._noted:
            return
        self._noted.add(name)
        is_the_users = _is_the_users_import()
        self._end_of_top = self._end_of_top or self._effect_so_far(is_the_users)
        is_late = bool(self._end_of_top)
        if is_late and not _is_always_preloaded(name):
            self._left_out.append(name)
            return
        # Comparing the private dictionary is 30 times as fast as comparing `os.environ`.
        raw = vars(os.environ).get("_data", os.environ)
        if (raw, sys.path, is_late) != self._last_seen:
            self._last_seen = (dict(raw), sys.path[:], is_late)
            added = added_to(self._initial_path, [p for p in sys.path if isinstance(p, str)])
            step = {"env": changes(self._initial), "path": added, "is_late": is_late}
            self._steps.append(step | {"modules": []})
        self._steps[-1]["modules"].append(name)
        if is_the_users and "." not in name:
            self._direct.append(name)

    def recipe(self) -> dict[str, Any]:
        own = own_modules()
        packages = {name.partition(".")[0] for name in own}

        def wanted(names: list[str]) -> list[str]:
            return [n for n in names[:] if n in sys.modules and n.partition(".")[0] not in packages]

        steps = (step | {"modules": wanted(step["modules"])} for step in self._steps[:])
        return {
            "steps": [step for step in steps if step["modules"]],
            "end_of_top": self._end_of_top,
            "left_out": wanted(self._left_out),
            "direct": wanted(self._direct),
            "own": sorted(packages - {"__main__", "__mp_main__"}),
            "sources": dict.fromkeys(sorted(set(own.values())), ""),
            "libraries": libraries(),
            "varying": self._diverged,
        }

    def _effect_so_far(self, is_the_users_import: bool) -> str:
        """Return "file:line" of a statement that has run and could affect an import, or ""."""
        position = _position_in_own_code()
        if position == self._last_position and not is_the_users_import:
            return ""  # One of the user's import statements leads to thousands of imports.
        self._last_position, own = position, own_modules()
        packages = {name.partition(".")[0] for name in own}
        for name, path in own.items():
            if path not in self._first_effects:
                self._first_effects[path] = _first_effect(path, name, packages)
            # A module that is not on the stack has run to its end.
            if (line := self._first_effects[path]) < math.inf and line <= position.get(path, line):
                return f"{path}:{line}"
        return ""


def _first_effect(path: str, module: str, own_packages: set[str]) -> float:
    if os.path.isdir(path):  # a package with no `__init__.py`
        return math.inf
    try:
        with open(path, "rb") as file:
            source = SourceFile(file.read())
        return source.first_effect(is_main=module == "__main__", own_packages=own_packages)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return 0


def _position_in_own_code() -> dict[str, int]:
    """Return the current line of each of the user's modules that is still running."""
    position, is_own = {}, _own_code_test()
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            name, path = frame.f_globals.get("__name__"), frame.f_globals.get("__file__")
            if isinstance(name, str) and isinstance(path, str) and is_own(name, path):
                position[path] = frame.f_lineno
        frame = frame.f_back
    return position


def _is_always_preloaded(name: str) -> bool:
    return name.partition(".")[0] in _ALWAYS_PRELOADED and name != _IMPORTS_A_FRAMEWORK


def _is_the_users_import() -> bool:
    """Whether the import statement behind the current `find_spec` is in the user's own code."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(("<frozen importlib._boot", _BOOT)):
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith(("<", *_library_prefixes()))


def _library_prefixes() -> tuple[str, ...]:
    return _prefixes_for(tuple(map(str, sys.path)), file_of(sys.modules.get("torch")))


@functools.lru_cache(maxsize=1)
def _prefixes_for(*what_libraries_depends_on: object) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in libraries())
