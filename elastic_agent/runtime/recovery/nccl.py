"""The variables that NCCL and torch's backend for it need from us, and the versions that work."""

from collections.abc import Collection

WATCHDOG = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# With these, a communicator can be aborted and the process goes on. Unless both of the dump
# variables are 0, a group's destructor waits for a watchdog that is asleep.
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


def for_the_probe(given: Collection[str], torch_version: str, has_nccl: bool) -> dict[str, str]:
    """The variables that let the probe see collectives, unless the user has `given` them."""
    wanted = {}
    release = tuple(map(int, torch_version.split(".")[:2]))
    old_name, new_name = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    # Later releases record by default. From 2.8 on, the old name gets a warning.
    if release <= (2, 9) and old_name not in given and new_name not in given:
        wanted[new_name if release >= (2, 8) else old_name] = "2000"
    # An event at the start of each collective is all that tells a stuck GPU from one that waits.
    if has_nccl and not {"TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING"} & {*given}:
        wanted["TORCH_NCCL_ENABLE_TIMING"] = "1"
    return wanted


def why_abort_is_unsafe(version: tuple[int, ...]) -> str | None:
    if version[:3] < (2, 26, 2) or (2, 28, 3) <= version[:3] <= (2, 28, 8):
        return (
            f"NCCL {'.'.join(map(str, version))} cannot be relied on to abort a collective. "
            "@recoverable wants 2.26.2 or later, but not 2.28.3 to 2.28.8"
        )
    return None
