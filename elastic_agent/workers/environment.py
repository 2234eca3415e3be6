"""A worker's environment variables and arguments."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.agent.server import WorkerSpec

from elastic_agent.boot._resilient_trackers import RUN_VARIABLE, id_for_rank
from elastic_agent.runtime.recovery import nccl
from elastic_agent.workers import Assignment
from rendezvous.errors import UsageError
from rendezvous.job_key import KEY_VARIABLE
from rendezvous.records.base import Endpoint

BOOT = str(Path(__file__).parents[1] / "boot")

_INHERITED = (nccl.WATCHDOG, "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")  # if the agent has them
_MACRO = re.compile(r"\$\$|\$\{local_rank\}|\$local_rank\b", re.ASCII)


def rank(spec: WorkerSpec, assignment: Assignment, local_rank: int) -> int:
    return assignment.seat * spec.local_world_size + local_rank


def variables(spec: WorkerSpec, assignment: Assignment, local_rank: int) -> dict[str, str]:
    """Return the variables that torchrun sets for a worker, and shows to a `LogsSpecs`."""
    per_seat = spec.local_world_size
    values = {
        "RANK": rank(spec, assignment, local_rank),
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": assignment.seat,
        "ROLE_RANK": assignment.role_index * per_seat + local_rank,
        "ROLE_NAME": spec.role,
        "WORLD_SIZE": assignment.size * per_seat,
        "LOCAL_WORLD_SIZE": per_seat,
        "GROUP_WORLD_SIZE": assignment.size,
        "ROLE_WORLD_SIZE": assignment.role_size * per_seat,
        "MASTER_ADDR": assignment.master.address,
        "MASTER_PORT": assignment.master.port,
        "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
        "TORCHELASTIC_MAX_RESTARTS": assignment.max_restarts,
        "TORCHELASTIC_RUN_ID": assignment.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        **_tracker_variables(assignment.run, rank(spec, assignment, local_rank)),
        nccl.WATCHDOG: nccl.default_error_handling(torch.distributed),
    }
    for name in _INHERITED:
        if name in os.environ:
            values[name] = os.environ[name]
    if devices := own_devices(spec):
        values["LOCAL_RANK"] = 0
        values["CUDA_VISIBLE_DEVICES"] = values[_device_list()] = devices[local_rank]
    return {name: str(value) for name, value in values.items()}


def _tracker_variables(run: str, rank: int) -> dict[str, str]:
    """Keep all rounds in one run of an experiment tracker, unless the user has chosen a run."""
    # Our run's name contains a node's name, which may not be valid for a folder or for W&B.
    run_id = hashlib.sha256(run.encode()).hexdigest()[:12]
    values = {RUN_VARIABLE: run_id}
    # With any of these W&B chooses the run by itself, or refuses to resume one.
    if not {"WANDB_SWEEP_ID", "WANDB_FORK_FROM", "WANDB_RESUME_FROM"} & os.environ.keys():
        defaults = {"WANDB_RUN_ID": id_for_rank(run_id, rank), "WANDB_RESUME": "allow"}
        values |= {name: value for name, value in defaults.items() if name not in os.environ}
    return values


def own_devices(spec: WorkerSpec) -> list[str]:
    """Return the one GPU that each worker sees with `--virtual-local-rank`, or else nothing."""
    if not getattr(spec, "virtual_local_rank", False):
        return []
    visible = os.environ.get(_device_list())
    if visible is None:
        return [str(index) for index in range(spec.local_world_size)]
    devices = [device.strip() for device in visible.split(",")]
    if len(devices) < spec.local_world_size:
        raise UsageError(
            f"--virtual-local-rank needs a GPU for each of {spec.local_world_size} workers, but"
            f" {_device_list()} is {visible!r}. List more GPUs, or lower --nproc-per-node."
        )
    return devices


def _device_list() -> str:
    """Name the variable that lists this agent's GPUs. On ROCm, HIP's overrides CUDA's."""
    of_hip = "HIP_VISIBLE_DEVICES"
    return of_hip if os.environ.get(of_hip) else "CUDA_VISIBLE_DEVICES"


def complete(own: Mapping[str, str]) -> dict[str, str]:
    """A worker's whole environment: the agent's, its `own` variables, and the probe's needs."""
    env = {**os.environ, **own}
    env |= nccl.for_the_probe(env, torch.__version__, torch.distributed.is_nccl_available())
    env.pop("PET_AGENT", None)  # A torchrun that the worker itself runs must use the stock agent.
    env.pop(KEY_VARIABLE, None)  # Scripts and experiment trackers log their variables.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT, env.get("PYTHONPATH")]))
    return env


def for_fork_server(spec: WorkerSpec) -> tuple[dict[str, str], set[str]]:
    """Return the variables that are equal for all workers and rounds, and the others' names."""
    placeholder = Assignment("", 0, 0, 0, 1, 0, 1, Endpoint(address="", port=0))  # any will do
    own = variables(spec, placeholder, 0)
    constant = set(_INHERITED)
    if own_devices(spec):
        constant.remove("CUDA_VISIBLE_DEVICES")
    per_worker = {*own, "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_TIMER_FILE"} - constant
    return {k: v for k, v in complete(own).items() if k not in per_worker}, per_worker


def arguments(args: Sequence[Any], local_rank: int) -> list[Any]:
    """Fill in `${local_rank}`. Unlike stock torchrun, keep `$$`, which may be in a password."""

    def fill(match: re.Match[str]) -> str:
        return "$$" if match[0] == "$$" else str(local_rank)

    return [_MACRO.sub(fill, arg) if isinstance(arg, str) else arg for arg in args]
