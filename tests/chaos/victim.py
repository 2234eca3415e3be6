"""`examples/train.py`, with the puppet's journal and with `flaws`."""

import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "tests" / "support"), str(ROOT / "examples")]

import flaws  # noqa: E402
import puppet  # noqa: E402
import train  # noqa: E402

steps = 0


def after_a_step(*_):
    global steps
    flaws.show()
    if (steps := steps + 1) == 2:
        puppet.note("training")


puppet.arrive()
register_optimizer_step_post_hook(after_a_step)
sys.argv[1:] = ["--steps", Path("steps").read_text(), "--save-every", "3", "--pause", "0.2"]
train.main()
