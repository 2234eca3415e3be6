"""Notes which modules this worker imports, in order, and what its variables were at the time.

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

_BOOT = os.path.dirname(os.path.dirname(__file__))

recorder: Recorder | None = None


def is_native(variable: str) -> bool:
    return variable.startswith(_NATIVE)


def install(steps: list[dict[str, Any]]) -> None:
    """A warm worker goes on from the `steps` of its server."""
    global recorder
    if VARIABLE in os.environ:
        recorder = Recorder(steps, os.environ.pop(VARIABLE).split())
        sys.meta_path.insert(0, recorder)


def changes(before: dict[str, str]) -> dict[str, str | None]:
    now = os.environ.copy()
    return {
        name: now.get(name) for name in sorted({*before, *now}) if before.get(name) != now.get(name)
    }


def libraries() -> list[str]:
    """The folders whose modules count as installed."""
    torch = file_of(sys.modules.get("torch"))  # even if it was built in place
    stdlib = os.path.dirname(os.__file__)
    ours = os.path.dirname(os.path.dirname(_BOOT))  # even if it is installed as editable
    folders = [stdlib, ours, *site.getsitepackages(), site.getusersitepackages()]
    return [
        *folders,
        *(p for p in sys.path if p.endswith("lib-dynload")),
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
    prefixes = (*(os.path.join(folder, "") for folder in libraries()), _BOOT)
    package = sys.orig_argv[3].partition(".")[0] if sys.orig_argv[2:3] == ["-m"] else None
    return {
        name: path
        for name, module in sys.modules.copy().items()
        if (path := file_of(module))
        and (not path.startswith(prefixes) or name.partition(".")[0] in (package, "__main__"))
    }


class Recorder:
    def __init__(self, steps: list[dict[str, Any]], diverged: list[str]) -> None:
        self._steps, self._diverged = steps, diverged
        self._noted = {name for step in steps for name in step["modules"]}
        self._initial = os.environ.copy()
        self._last_seen: object = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._noted:
            return
        self._noted.add(name)
        # Comparing the private dictionary is 30 times as fast as comparing `os.environ`.
        raw = vars(os.environ).get("_data", os.environ)
        if raw != self._last_seen:
            self._last_seen = dict(raw)
            self._steps.append({"env": changes(self._initial), "modules": []})
        self._steps[-1]["modules"].append(name)

    def recipe(self) -> dict[str, Any]:
        own = own_modules()
        packages = {name.partition(".")[0] for name in own}

        def is_wanted(name: str) -> bool:
            return name in sys.modules and name.partition(".")[0] not in packages

        steps = (s | {"modules": list(filter(is_wanted, s["modules"]))} for s in self._steps[:])
        return {
            "steps": [step for step in steps if step["modules"]],
            "own": sorted(packages - {"__main__", "__mp_main__"}),
            "sources": dict.fromkeys(sorted(set(own.values())), ""),
            "libraries": libraries(),
            "varying": self._diverged,
        }
