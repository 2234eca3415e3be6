"""What a fault costs a job with 500 MB of state on each of two ranks, and what `commit` costs."""

import os
import signal
import time
from pathlib import Path
from statistics import median

from benchmarks.launchers import Job
from tests.support.cluster import until

HEAVY = Path(__file__).with_name("heavy.py")
JOBS = {
    "stock, with a checkpoint every 100 steps": ("stock", "checkpoints"),
    "`recoverable`, the same state on both ranks (DDP)": ("ours", "replicated"),
    "`recoverable`, each rank its own (FSDP)": ("ours", "sharded"),
}


def one_fault(job, at):
    """Kill rank 1 at that step. Return the seconds until the job is past it, and the steps lost."""

    def past(step):
        return until(lambda: next((e for e in job.journal("step") if e.step > step), None))

    past(at - 1)
    last = job.journal("step")[-1]
    os.kill(last.pid, signal.SIGKILL)
    killed = time.monotonic()
    again = past(last.step + 1)
    return again.time - killed, max(0, last.step - again.first)


def measure(folder, etcd, runs):
    yield "500 MB of state", "a kill, to new progress", "steps done again", "a step of 0.1 s takes"
    for title, (launcher, kind) in JOBS.items():
        with Job(folder, etcd, launcher, HEAVY, kind) as job:
            job.add(), job.add()
            job.until_noted("step")
            if launcher == "ours":
                until(lambda: all(seat["warm"] for seat in job.status()["seats"]))
            now = job.journal("step")[-1].step
            # For stock, the faults are spread evenly between two checkpoints.
            points = [
                100 + 100 * (2 * n + 1) // (2 * runs) if launcher == "stock" else now + 8 * (n + 1)
                for n in range(runs)
            ]
            seconds, steps = zip(*(one_fault(job, at) for at in points), strict=True)
            step = median(entry.seconds for entry in job.journal("step") if entry.step > now)
        yield title, f"{median(seconds):.1f} s", f"{median(steps):g}", f"{step:.2f} s"
