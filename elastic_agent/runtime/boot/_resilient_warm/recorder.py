"""Notes which modules this worker imports, in order, and what its script had set up by then.

That is the recipe for a fork server. It lists installed modules only: the user's own are named
apart, and are read afresh by every worker.
"""

from __future__ import annotations

import os
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "TORCHRUN_RESILIENT_RECORD"  # its value lists variables that a warm start got wrong

# Variables that native libraries may read as they are loaded, which Python cannot observe.
_NATIVE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "NPY_", "DNNL_", "ONEDNN_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "ARROW_", "GRPC_", "TF_", "RAYON_"),
)

STREAMS = ("stdin", "stdout", "stderr")
# A venv may take in another's packages through a .pth file. So may an editable install take in the
# user's own code, which is why only the name of a folder tells.
_LIBRARY_NAMES = ("site-packages", "dist-packages", "lib-dynload")
_DEFAULT_LEVEL = 30  # of the root logger

_BOOT = os.path.dirname(os.path.dirname(__file__))

recorder: Recorder | None = None


def is_native(variable: str) -> bool:
    return variable.startswith(_NATIVE)


def install(earlier: dict[str, Any]) -> None:
    """A warm worker goes on from the `earlier` recipe, which is its server's."""
    global recorder
    if VARIABLE in os.environ:
        recorder = Recorder(earlier, os.environ.pop(VARIABLE).split())
        sys.meta_path.insert(0, recorder)


def changes(before: dict[str, str]) -> dict[str, str | None]:
    now = os.environ.copy()
    return {
        name: now.get(name) for name in sorted({*before, *now}) if before.get(name) != now.get(name)
    }


def additions(before: list[Any], after: list[Any]) -> tuple[list[Any], list[Any]]:
    """The items that were put in front of a list's old ones, and those that were put elsewhere."""
    first = next((index for index, item in enumerate(after) if item in before), 0)
    return after[:first], [item for item in after[first:] if item not in before]


def set_up() -> list[str]:
    """Name the streams that have been replaced, and "logging" if the root logger is configured."""
    names = [name for name in STREAMS if getattr(sys, name) is not getattr(sys, f"__{name}__")]
    # Not through its attributes, whose readers the fork server watches for.
    root = getattr(getattr(sys.modules.get("logging"), "root", None), "__dict__", None)
    is_configured = root and (root["handlers"] or root["level"] != _DEFAULT_LEVEL)
    return [*names, "logging"] if is_configured else names


def libraries() -> list[str]:
    """The folders whose modules count as installed."""
    torch = file_of(sys.modules.get("torch"))  # even if it was built in place
    stdlib = os.path.dirname(os.__file__)
    ours = os.path.dirname(os.path.dirname(_BOOT))  # even if it is installed as editable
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
    """The user's modules that are loaded, with their files. `-m pkg.train` makes `pkg` theirs."""
    prefixes = (*_folders(libraries()), _BOOT)
    package = sys.orig_argv[3].partition(".")[0] if sys.orig_argv[2:3] == ["-m"] else None
    return {
        name: path
        for name, module in sys.modules.copy().items()
        if (path := file_of(module))
        and (not path.startswith(prefixes) or name.partition(".")[0] in (package, "__main__"))
    }


class Recorder:
    def __init__(self, earlier: dict[str, Any], diverged: list[str]) -> None:
        self._steps: list[dict[str, Any]] = earlier.get("steps", [])
        self._set_up = {what: list(names) for what, names in earlier.get("set_up", {}).items()}
        self._direct: list[str] = earlier.get("direct", [])
        self._diverged = diverged
        self._noted = {name for step in self._steps for name in step["modules"]}
        self._initial, self._initial_path = os.environ.copy(), sys.path[:]
        self._last_seen: object = None

    def take_as_given(self, variables: dict[str, str]) -> None:
        """For those that the agent gives a survivor anew. They are none of the script's doing."""
        self._initial |= variables

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._noted:
            return
        self._noted.add(name)
        # Comparing the private dictionary is 30 times as fast as comparing `os.environ`.
        raw = vars(os.environ).get("_data", os.environ)
        if (raw, sys.path) != self._last_seen:
            self._last_seen = (dict(raw), sys.path[:])
            added = additions(self._initial_path, [p for p in sys.path if isinstance(p, str)])
            self._steps.append({"env": changes(self._initial), "path": added, "modules": []})
        self._steps[-1]["modules"].append(name)
        for what in set_up():
            self._set_up.setdefault(what, []).append(name)
        if "." not in name and _is_the_users_import():
            self._direct.append(name)

    def recipe(self) -> dict[str, Any]:
        own = own_modules()
        packages = {name.partition(".")[0] for name in own}

        def wanted(names: list[str]) -> list[str]:
            return [n for n in names[:] if n in sys.modules and n.partition(".")[0] not in packages]

        steps = (step | {"modules": wanted(step["modules"])} for step in self._steps[:])
        return {
            "steps": [step for step in steps if step["modules"]],
            "set_up": {what: wanted(names) for what, names in self._set_up.copy().items()},
            "direct": wanted(self._direct),
            "own": sorted(packages - {"__main__", "__mp_main__"}),
            "sources": dict.fromkeys(sorted(set(own.values())), ""),
            "libraries": libraries(),
            "varying": self._diverged,
        }


def _is_the_users_import() -> bool:
    """Whether the statement that has led to the present `find_spec` is in the user's own code."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(("<frozen importlib._boot", _BOOT)):
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith(("<", *_folders(libraries())))


def _folders(paths: list[str]) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)
