"""Error output in the shapes that Python, torch and NCCL give it."""

import re

ECC = """\
RuntimeError: CUDA error: uncorrectable ECC error encountered
CUDA kernel errors might be asynchronously reported at some other API call.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [::1]:7083."
CPP_STACK = (
    "Exception raised from check at CUDAException.cpp:43 (most recent call first):\n"
    + "".join(
        f"frame #{n}: c10::Error::Error() + 0x96 (0x7f31 in /lib/libc10.so)\n" for n in range(70)
    )
)
CUDA_WARNINGS = (
    "[W501 10:00:00.1 CUDAGuardImpl.h:119] Warning: CUDA warning: {} (function destroyEvent)\n"
)
AT_EXIT = """\
[rank3]:[W501 10:00:01.2 ProcessGroupNCCL.cpp:1496] Warning: WARNING: destroy_process_group() was \
not called before program exit, which can leak resources. (function operator())
Exception ignored in: <function Loader.__del__ at 0x7f00>
Traceback (most recent call last):
  File "loader.py", line 9, in __del__
ConnectionResetError: [Errno 104] Connection reset by peer
wandb: Find logs at: wandb/run-1/logs
"""
PROGRESS = "step 41 loss 2.31\nstep 42 loss 2.30\n"


def traceback(message: str, *, frame: str = "<module>", source: str = "main()") -> str:
    return (
        "Traceback (most recent call last):\n"
        f'  File "train.py", line 90, in {frame}\n'
        f"    {source}\n"
        f"{message.rstrip()}\n"
    )


def chained(first: str, second: str) -> str:
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    return traceback(first, frame="main") + link + traceback(second)


def ranked(text: str) -> str:
    return re.sub(r"(?m)^(?=.)", "[rank3]: ", text)


def watchdog(message: str) -> str:
    what = f"[PG ID 0 Rank 3] Process group watchdog thread terminated with exception: {message}"
    return (
        f"[rank3]:[E501 10:00:00.1 ProcessGroupNCCL.cpp:1895] {what}\n{CPP_STACK}\n"
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  {what}\n{CPP_STACK}\n"
    )


WATCHDOG_TIMEOUT = watchdog("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(...)")


def new_backend(*messages):
    """What torch 2.16's NCCL backend logs."""
    prefix = "[rank3]:[E1231 13:15:48.905688547 ProcessGroupNCCL.cpp:398] [TC][rank=3][name=0]"
    return "".join(f"{prefix} {message}\n" for message in messages)


def new_backends_error(error):
    return new_backend(
        f"nccl hit async error on rank 3: {error}",
        f"Aborting process on rank 3 due to error - nccl hit async error: {error}",
        "Waiting 15000ms for health check and flight recorder dump before aborting",
    )
