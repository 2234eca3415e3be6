"""Checks for mistakes in torchrun's arguments that stock torchrun would report as a traceback."""

import contextlib
import os
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from torch.distributed.run import determine_local_world_size

from elastic_agent.runtime.cgroups import cgroups
from elastic_agent.workers.main_file import find_top_level
from rendezvous.errors import UsageError


def check_script(args: Namespace) -> None:
    script = args.training_script
    if args.module and not args.run_path:
        if not args.no_python and "PYTHON_EXEC" not in os.environ and not find_top_level(script):
            raise UsageError(
                f"there is no module {script!r} here. Install it, or check the spelling and the "
                "working directory."
            )
    elif args.no_python and not args.run_path:
        if not shutil.which(script):
            raise UsageError(
                f"{script!r} is not an executable file, here or on PATH. Check the spelling and "
                "its permissions, or leave out --no-python."
            )
    elif not script.startswith("-") and not os.path.exists(script):
        raise UsageError(
            f"the script {script!r} does not exist (looked in {os.getcwd()}). Check the path, "
            "and that it is there on every node."
        )


def count(flag: str, value: int | str | None) -> int | None:
    if value is not None and not str(value).isdecimal():
        raise UsageError(f"{flag} is {value!r}. Give a whole number, 0 or more.")
    return None if value is None else int(value)


def workers_per_node(wanted: str) -> str:
    """Resolve `--nproc-per-node` as torch does, but count only the CPUs that may be used."""
    try:
        workers = determine_local_world_size(wanted)
    except ValueError as error:
        raise UsageError(
            f"--nproc-per-node {wanted}: {str(error).rstrip('.')}. Give a number, auto, cpu or gpu."
        ) from None
    if workers < 1:
        raise UsageError(f"--nproc-per-node {wanted} would start no workers. Give at least 1.")
    if wanted == "cpu" or (wanted == "auto" and not _has_accelerator()):
        workers = min([workers, len(os.sched_getaffinity(0)), *cpu_quotas()])
    return str(workers)


def _has_accelerator() -> bool:
    import torch

    return bool(torch.cuda.is_available() or torch.accelerator.is_available())


def cpu_quotas(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """Yield, in whole CPUs, the limit of each cgroup that this process is under."""
    with contextlib.suppress(OSError):
        for _, folder, is_v2 in cgroups("cpu", mount, membership):
            files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield max(1, quota // period)
