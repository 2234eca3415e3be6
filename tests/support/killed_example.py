"""Runs an example in which rank 1 is killed in the first round, and then again undisturbed."""

import contextlib
import functools
import gc
import os
import runpy
import signal
import sys
import time
from types import SimpleNamespace

from torch.optim.optimizer import register_optimizer_step_post_hook

import elastic_agent

_, fatal_step, *sys.argv = sys.argv
sys.path.insert(0, os.path.dirname(sys.argv[0]))


def die_in_the_fatal_step(optimizer, *_):
    is_now = any(state["step"] == int(fatal_step) for state in optimizer.state.values())
    if is_now and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        time.sleep(1)  # The step's fingerprint is sent by another thread.
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(die_in_the_fatal_step)
elastic_agent.State = functools.partial(elastic_agent.State, overhead=None)
elastic_agent.prepare_trainer = functools.partial(elastic_agent.prepare_trainer, overhead=None)
runpy.run_path(sys.argv[0], run_name="__main__")
gc.collect()

if accelerate_state := sys.modules.get("accelerate.state"):
    accelerate_state.AcceleratorState._reset_state(reset_partial_state=True)
nothing = SimpleNamespace(restore=lambda **_: 0, commit=lambda _: None)
elastic_agent.State = lambda *_, **__: contextlib.nullcontext(nothing)
elastic_agent.prepare_trainer = lambda trainer: trainer
sys.argv += ["--checkpoint-dir", "undisturbed"]
runpy.run_path(sys.argv[0], run_name="__main__")
gc.collect()
