"""The environment variables that we set for NCCL, and the NCCL versions that can abort."""

from collections.abc import Mapping
from types import ModuleType

from elastic_agent.boot._resilient_probe.collectives import (
    TIMING,
    TIMING_IS_OURS,
    TIMING_NAMES,
    timing_prevents_overlap,
)

WATCHDOG = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# These settings let the process continue after a communicator is aborted. Unless both dump
# variables are 0, a group's destructor waits for the sleeping watchdog.
FOR_ABORT = {
    WATCHDOG: "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "NCCL_NVLS_ENABLE": "0",
}
# With this value the watchdog ends the process without aborting the communicator first. An abort
# would let the script commit garbage.
END_THE_PROCESS = "3"


def hides_failures(dist: ModuleType) -> bool:
    """Whether `torch.distributed` has an NCCL backend that does not report its aborts (2.6)."""
    return dist.is_nccl_available() and not hasattr(dist.ProcessGroupNCCL, "get_error")


def default_error_handling(dist: ModuleType) -> str:
    """Return the value of `WATCHDOG` for a user who has set none.

    torchrun's default is 1: the watchdog aborts the communicator, and then ends the process. That
    is safe only with the original backend, which first waits a minute, in which the agent stops the
    worker. `ProcessGroupNCCL2` aborts at once, so a script could save the garbage results. With a
    backend that hides its aborts, nothing could keep the garbage out of a snapshot.
    """
    may_abort_at_once = hasattr(dist, "ProcessGroupNCCL2")
    return END_THE_PROCESS if may_abort_at_once or hides_failures(dist) else "1"


def for_the_probe(given: Mapping[str, str], torch_version: str, has_nccl: bool) -> dict[str, str]:
    """Return the variables that let the probe see collectives, except those already `given`."""
    wanted = {}
    release = tuple(map(int, torch_version.split(".")[:2]))
    old_name, new_name = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    # Later releases record by default. From 2.8 on, the old name gets a warning.
    if release <= (2, 9) and old_name not in given and new_name not in given:
        wanted[new_name if release >= (2, 8) else old_name] = "2000"
    # Only an event at the start of each collective tells a stuck GPU from one that waits for it.
    if has_nccl and given.keys().isdisjoint(TIMING_NAMES) and not timing_prevents_overlap(given):
        wanted |= {TIMING: "1", TIMING_IS_OURS: "1"}
    return wanted


def why_abort_is_unsafe(version: tuple[int, ...]) -> str | None:
    if version[:3] < (2, 26, 2) or (2, 28, 3) <= version[:3] <= (2, 28, 8):
        return (
            f"NCCL {'.'.join(map(str, version))} cannot be relied on to abort a collective. "
            "@recoverable wants 2.26.2 or later, but not 2.28.3 to 2.28.8"
        )
    return None
