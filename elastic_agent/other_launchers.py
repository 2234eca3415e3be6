"""Makes `PET_AGENT` work in launchers that bypass torchrun's command line, or warns if it cannot.

`torchrun_resilient.pth` calls `install` at the start of every Python that has the variable, so this
module imports only the standard library. Our own workers do not get the variable.
"""

import functools
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from elastic_agent import hook
from elastic_agent.boot._resilient_import_hook import after_import
from elastic_agent.launch import flags

# If one of these is above 1, another launcher has started this process as one of several.
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


@functools.cache  # In a venv, Python runs a .pth file twice.
def install() -> None:
    after_import(hook.TORCHRUN, "run", _in_place_of_torchrun)
    after_import("accelerate.utils.launch", "prepare_simple_launcher_cmd_env", _for_one_process)
    after_import("torch.distributed.distributed_c10d", "rendezvous", _with_a_warning)


def _in_place_of_torchrun(stock: Callable[[Namespace], None]) -> Callable[[Namespace], None]:
    """Wrap torchrun's `run`, which accelerate and `torch.distributed.launch` call directly."""

    def run(args: Namespace) -> None:
        if not os.environ.get("PET_AGENT"):
            stock(args)
        elif code := hook.hand_over(flags.from_another_launcher(args, sys.argv)):
            sys.exit(code)

    return run


def _for_one_process(stock: Callable[[Namespace], Any]) -> Callable[[Namespace], Any]:
    """Start our agent where `accelerate launch` skips torchrun: with one GPU or none."""

    def prepare(args: Namespace) -> Any:
        command, env = stock(args)
        is_one_of_many = any(env.get(name, "1") != "1" for name in _WORLD_SIZES)
        if is_one_of_many or args.num_machines > 1 or args.mpirun_hostfile:
            hook.warn_of_no_effect("accelerate does not start several CPU processes by torchrun")
        elif env.get("PET_AGENT"):
            from torch.distributed.run import get_args_parser

            os.environ.update(env)
            ours = get_args_parser().parse_args(["--nnodes=1", "--nproc-per-node=1", "script"])
            for name in ("training_script", "training_script_args", "module", "no_python"):
                setattr(ours, name, getattr(args, name))
            ours.max_restarts, ours.standalone = args.max_restarts, "PET_RDZV_BACKEND" not in env
            sys.exit(hook.hand_over(flags.from_another_launcher(ours, sys.argv)))
        return command, env

    return prepare


def _with_a_warning(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Warn in a worker that another launcher has started, such as `deepspeed` or a bare `srun`."""

    def rendezvous(*args: Any, **kwargs: Any) -> Any:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            hook.warn_of_no_effect("another launcher has started this worker")
        return stock(*args, **kwargs)

    return rendezvous
