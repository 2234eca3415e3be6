"""Runs first in a worker's interpreter, because the agent puts this folder on PYTHONPATH.

This module installs our hooks, takes the folder off the path again, and runs any `sitecustomize`
that it has shadowed. A wrapper script may run any Python at all, so the syntax here must be valid
in every version, and our package may not be installed.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_recorder = _fresh_start = None
_is_inherited = False  # whether the worker's Python subprocesses need this folder too

try:
    if "TORCHRUN_RESILIENT_SERVER" in os.environ:
        _fresh_start = __import__("_resilient_warm.server").server.serve()
    if "TORCHRUN_RESILIENT_RECORD" in os.environ:
        _recorder = __import__("_resilient_warm.recorder").recorder
    if sys.hexversion >= 0x030900F0:  # no torch that we support runs on an older one
        __import__("_resilient_notice")  # The hooks use it after this folder has left the path.
        __import__("_resilient_reinit").install()
        __import__("_resilient_probe").install()
        __import__("_resilient_trackers").install()
        __import__("_resilient_checkpoint_guard").install()
        _is_inherited = __import__("_resilient_code").install()
finally:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    sys.path_importer_cache.pop(_here, None)
    _rest = [
        entry
        for entry in os.environ.get("PYTHONPATH", _here).split(os.pathsep)
        if os.path.abspath(entry) != _here or _is_inherited
    ]
    if _rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(_rest)
    else:
        os.environ.pop("PYTHONPATH", None)

if _recorder:
    _recorder.install(_fresh_start.recipe if _fresh_start else {})
if _fresh_start:
    _fresh_start.hide()

_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)  # The running import expects this entry.
