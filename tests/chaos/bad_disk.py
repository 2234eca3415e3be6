"""A folder on which a job's calls fail or stall on demand. It builds `bad_disk.c` with `cc`."""

import os
import subprocess
from pathlib import Path

KINDS = ("fails", "stalls")


class BadDisk:
    """Make it before the first agent is started. This process's own calls are never affected."""

    def __init__(self, cluster, name):
        self.folder = cluster.folder.resolve() / name
        library, source = cluster.folder.parent / "bad_disk.so", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        # Agents are forked from a server, which gets this process's environment.
        os.environ["LD_PRELOAD"] = str(library)
        cluster.env |= {"LD_PRELOAD": str(library), "BAD_DISK": str(self.folder)}

    def spoil(self, kind):
        self._flag(kind).touch()

    def mend(self):
        for kind in KINDS:
            self._flag(kind).unlink(missing_ok=True)

    def was_met(self, kind):
        """Whether any call has failed or stalled since `spoil`."""
        return self._flag(kind).stat().st_size > 0

    def saved_step(self):
        steps = (int(path.name.removeprefix("step-")) for path in self.folder.glob("step-*"))
        return max(steps, default=0)

    def _flag(self, kind):
        return self.folder.with_name(f"{self.folder.name}.{kind}")
