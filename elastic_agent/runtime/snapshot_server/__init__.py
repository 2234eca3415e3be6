"""Replicates and saves a snapshot after the worker has written it to shared memory.

A `service` fetches one rank's snapshots, sends copies to another node, and runs `saves`. Under our
agent a seat's services all run in one `server`, a child of the agent, which the worker calls
through a `client`. Under another launcher the service runs in the worker. While no workers run,
`between_rounds` makes the saves.

torch is imported only for a job with a `checkpoint_dir`, so that a server starts quickly.
"""

import gc
import signal

# A checkpoint's index has so many short-lived lists that collections would take most of the time.
GC_THRESHOLD = 200_000


def set_up_process() -> None:
    """Call this first in each of the agent's children."""
    # Block signals: schedulers signal every process of a job, just when the last save is due.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gc.set_threshold(GC_THRESHOLD)
