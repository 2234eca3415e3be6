"""What a fault costs a job with 500 MB of state on each of two ranks."""

import os
import signal
import time
from pathlib import Path
from statistics import mean

from benchmarks.launchers import Job
from tests.support.cluster import until

HEAVY = Path(__file__).with_name("heavy.py")
JOBS = {
    "Standard torchrun, checkpoint every 100 steps": (
        "stock",
        "checkpoints",
        "--save-every",
        "100",
    ),
    "`State`, replicated state (as in DDP)": ("ours", "state"),
    "`State`, sharded state (as in FSDP)": ("ours", "state", "--sharded"),
    "`@recoverable`, replicated state": ("ours", "recoverable"),
    "`@recoverable`, sharded state": ("ours", "recoverable", "--sharded"),
}
SECONDS = 40


def past(job, step):
    return until(lambda: next((e for e in job.journal("step") if e.step > step), None))


def start(job):
    """Return once two agents train, and nothing is left of their start."""
    job.busy_cores = 0.6
    job.add(), job.add()
    past(job, 10)
    if job.launcher == "ours":
        until(lambda: all(seat["warm"] for seat in job.status()["seats"]))


def steps_at_rest(job, seconds=SECONDS):
    began = time.monotonic()
    time.sleep(seconds)
    return [entry for entry in job.journal("step") if entry.time - entry.seconds > began]


def step_between_snapshots(job, share):
    """Wait for the third snapshot from now. Return the step that is so far on to the next."""
    now = job.journal("step")[-1].time

    def snapshots():
        steps = [e.step for e in job.journal("step") if e.time > now and e.snapshot]
        return len(steps) >= 3 and steps

    *_, before, last = until(snapshots)
    return last + round(share * (last - before))


def one_fault(job, at):
    """Kill rank 1 at that step. Return the seconds until the job is past it, and the steps lost."""
    past(job, at - 10)
    while (last := job.journal("step")[-1]).step < at:  # `past` may be three steps late.
        time.sleep(0.02)
    os.kill(last.pid, signal.SIGKILL)
    killed = time.monotonic()
    again = past(job, last.step + 1)
    return again.time - killed, max(0, last.step - again.first)


def measure(folder, etcd, runs):
    yield "Set-up", "Time from a kill to new progress", "Speed-up", "Steps repeated"
    stocks = None
    for title, (launcher, *flags) in JOBS.items():
        with Job(folder, etcd, launcher, HEAVY, *flags) as job:
            start(job)
            # The faults are spread evenly between two checkpoints, or between two snapshots.
            shares = [(2 * n + 1) / (2 * runs) for n in range(runs)]
            if launcher == "stock":
                points = (100 + round(100 * share) for share in shares)
            else:
                one_fault(job, job.journal("step")[-1].step)  # Snapshots are rare until a fault.
                points = (step_between_snapshots(job, share) for share in shares)
            seconds, lost = zip(*(one_fault(job, at) for at in points), strict=True)
        stocks = stocks or mean(seconds)
        yield title, f"{mean(seconds):.1f} s", f"{stocks / mean(seconds):.1f}", f"{mean(lost):.0f}"
