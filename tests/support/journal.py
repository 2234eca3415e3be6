"""How a test's script tells what it does, and takes orders. Its folder is on that script's path."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))


def note(what, **details):
    round_ = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) + 1
    entry = {"what": what, "rank": RANK, "round": round_, "pid": os.getpid(), **details}
    with open("journal", "a") as journal:
        journal.write(json.dumps(entry | {"node": os.environ.get("PET_NODE_NAME")}) + "\n")


def at(moment):
    if (order := Path("orders", f"{RANK}-{moment}")).exists():
        code = order.read_text()
        order.unlink()
        exec(code, vars(sys.modules["__main__"]))


class Steps:
    """Notes the steps of a framework's loop, which goes on to the one in the file `last`."""

    def __init__(self):
        self._first = None

    def begin(self, step):
        if self._first is None:
            self._first = step
            note("entered", step=step, is_warm="_resilient_warm.server" in sys.modules)

    def end(self, step):
        """Return whether that was the last."""
        note("committed", step=step, since=step - self._first)
        at("pause")
        time.sleep(float(os.environ.get("PAUSE", 0.05)))
        return os.path.exists("last") and step >= int(Path("last").read_text())


def again_unchanged():
    """Run the script once more, with no faults and without the line. This spares its imports."""
    os.environ["PAUSE"] = "0"
    sys.argv += ["--unchanged", "--folder", "calm"]
    runpy.run_path(sys.argv[0], run_name="again")
