"""`examples/train.py`, with the puppet's journal. It hangs when it is told to.

A file `flaw-NODE` makes every worker on that node crash, hang or be slow.
"""

import os
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "tests" / "support"), str(ROOT / "examples")]

import puppet  # noqa: E402
import train  # noqa: E402

FLAW = Path(f"flaw-{puppet.NODE}")
steps = 0


def after_a_step(*_):
    global steps
    flaw = FLAW.read_text() if FLAW.exists() else ""
    if flaw == "crashes":
        os.abort()
    time.sleep({"hangs": 999, "is slow": 0.4}.get(flaw, 0))
    if (steps := steps + 1) == 2:
        puppet.note("training")
    while os.path.exists(f"orders/{os.getpid()}"):
        time.sleep(1)


puppet.arrive()
register_optimizer_step_post_hook(after_a_step)
sys.argv[1:] = ["--steps", Path("steps").read_text(), "--save-every", "3", "--pause", "0.2"]
train.main()
