"""Messages from a worker that must reach the user, however the script has set up `logging`."""

import os
import sys
import time

NODE_VARIABLE = "TORCHRUN_RESILIENT_NODE"  # the agent's node name, which need not be the host name


def notice(text: str) -> None:
    """Write a line to standard error in the format of the agent's log, with the rank added."""
    seconds, milliseconds = divmod(int(time.time() * 1000), 1000)
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    source = os.environ.get(NODE_VARIABLE) or os.uname().nodename
    if rank := os.environ.get("RANK"):
        source += f" rank {rank}"
    sys.stderr.write(f"[resilient {clock}.{milliseconds:03d} {source}] {text}\n")
    sys.stderr.flush()
