"""Spoils the steps of a framework's script as the file `plan.json` says, if there is one.

The plan has the `last` step, the `faults`, and the steps to `omit` in the undisturbed run. Each
fault has a `step`, and may be limited to a `rank` or a `node`, or happen `once`. With the file
`hold`, the script idles before each step after the one in that file.
"""

import json
import os
import time
from pathlib import Path

from journal import RANK, Steps, note


class Spoiler:
    def __init__(self, folder, *, is_undisturbed):
        plan = json.loads(file.read_text()) if (file := Path("plan.json")).exists() else {}
        self._folder, self._is_undisturbed = folder, is_undisturbed
        self._faults = [] if is_undisturbed else plan.get("faults", [])
        self.omitted = plan.get("omit", []) if is_undisturbed else []
        Steps.last = plan.get("last", Steps.last)

    def spoil(self, step, loss):
        """Call this on each batch's loss. `step` counts from 1."""
        while not self._is_undisturbed and step > self._held_at():
            time.sleep(0.02)
        here = {"step": step, "rank": RANK, "node": os.environ.get("PET_NODE_NAME")}
        for number, fault in enumerate(self._faults):
            is_here = all(fault.get(key, value) == value for key, value in here.items())
            done = Path(f"fault-{number}")
            if is_here and not (fault.get("once") and done.exists()):
                done.touch()
                return loss * float("nan")
        return loss

    def note_checkpoints(self):
        if RANK == 0 and not self._is_undisturbed:
            note("checkpoints", names=[path.name for path in Path(self._folder).glob("*")])

    def _held_at(self):
        try:
            return int(Path("hold").read_text())
        except FileNotFoundError:
            return float("inf")
