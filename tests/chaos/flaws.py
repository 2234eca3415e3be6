"""What the storm can make a worker do. The victims import this from their own folder."""

import os
import time
from pathlib import Path

import puppet

FLAW = Path(f"flaw-{puppet.NODE}")


def show():
    """Call this at every step. It hangs on an order for this worker.

    A file `flaw-NODE` makes every worker on that node crash, hang or be slow.
    """
    flaw = FLAW.read_text() if FLAW.exists() else ""
    if flaw == "crashes":
        os.abort()
    time.sleep({"hangs": 999, "is slow": 0.4}.get(flaw, 0))
    while os.path.exists(f"orders/{os.getpid()}"):
        time.sleep(1)
