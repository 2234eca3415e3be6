"""What NCCL needs for a communicator to be aborted, and the process to go on."""

WATCHDOG = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# Without both of the dump variables, a group's destructor joins a watchdog that is asleep.
FOR_ABORT = {
    WATCHDOG: "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def why_abort_is_unsafe(version: tuple[int, ...]) -> str | None:
    if version[:3] < (2, 26, 2) or (2, 28, 3) <= version[:3] <= (2, 28, 8):
        return (
            f"NCCL {'.'.join(map(str, version))} cannot be relied on to abort a collective. "
            "@recoverable wants 2.26.2 or later, but not 2.28.3 to 2.28.8"
        )
    return None
