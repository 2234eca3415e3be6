"""What the job with 500 MB of state loses to ten minutes of faults, under each launcher."""

import math
import os
import random
import signal
import time
from itertools import pairwise
from statistics import mean, median

from benchmarks.launchers import Job
from benchmarks.recovery import HEAVY, past, start, steps_at_rest
from benchmarks.restart import NAMES
from tests.support.cluster import until

SECONDS = 600
BETWEEN_FAULTS = 60
KINDS = ("worker", "node", "worker", "worker", "worker", "node", "worker", "worker", "hang")
SEED = 1
SPARES_LEAD = 20  # seconds, in which it does its imports
OUR_SAVE_EVERY = 400  # steps


def faults():
    """One at a random moment of each minute's middle half, with its kind.

    The hang comes last, with the time to recover from it: the other launchers would not
    notice it until long after the run.
    """
    chance = random.Random(SEED)
    for number, kind in enumerate(KINDS):
        yield BETWEEN_FAULTS * (number + chance.uniform(0.25, 0.75)), kind


def calibrate(folder, etcd):
    """Under stock: the seconds of a step with no save, and the steps between saves that lose least.

    That is Young's interval, the root of twice a save's cost times the time between faults.
    """
    with Job(folder, etcd, "stock", HEAVY, "checkpoints", "--save-every", "50") as job:
        start(job)
        steps = steps_at_rest(job)
    # Rank 1 notes the steps, and waits for rank 0's save in the step after it.
    periods = [(entry.step % 50 == 1, entry.time - last.time) for last, entry in pairwise(steps)]
    step = mean(seconds for is_saving, seconds in periods if not is_saving)
    save = median(seconds for is_saving, seconds in periods if is_saving) - step
    return step, round(math.sqrt(2 * save * BETWEEN_FAULTS) / step)


def cause_a_fault(job, kind):
    """It spares the first node, as the other launchers do not survive the loss of their store."""
    began = time.monotonic()
    until(lambda: job.journal("step")[-1].time > began, "the job to train")
    worker = next(entry for entry in job.journal("began")[-2:] if entry.node != "node0")
    if kind == "node":
        job.on(worker.node).kill_node()
    else:
        os.kill(worker.pid, signal.SIGSTOP if kind == "hang" else signal.SIGKILL)


def seconds_lost(job, step):
    """Return the time lost up to the hang, and in all. `step` is the seconds of a plain step.

    A spare comes only for a node's fault: with one, a worker's puts stock in a restart loop.
    """
    start(job)
    job.settle()
    first, began = past(job, job.journal("step")[-1].step), time.monotonic()

    def sleep_until(moment):
        time.sleep(max(0, began + moment - time.monotonic()))

    for moment, kind in faults():
        if kind == "node":
            sleep_until(moment - SPARES_LEAD)
            job.add()
        sleep_until(moment)
        cause_a_fault(job, kind)
    sleep_until(SECONDS)

    def lost_within(seconds):
        steps = [entry.step for entry in job.journal("step") if entry.time <= first.time + seconds]
        return seconds - step * (max(steps) - first.step)

    return lost_within(moment), lost_within(SECONDS)


def measure(folder, etcd, runs):
    step, best = calibrate(folder, etcd)
    lost = {}
    for launcher in NAMES:
        kind, every = ("state", OUR_SAVE_EVERY) if launcher == "ours" else ("checkpoints", best)
        with Job(folder, etcd, launcher, HEAVY, kind, "--save-every", str(every)) as job:
            lost[launcher] = every, *seconds_lost(job, step)
        print(NAMES[launcher], lost[launcher], flush=True)
    better = min(to_kills for launcher, (_, to_kills, _) in lost.items() if launcher != "ours")
    yield (
        "Launcher",
        "Steps between checkpoints",
        "Time lost before the hang",
        "Relative to the better alternative",
        "Time lost in ten minutes",
        "Goodput",
    )
    for launcher, (every, to_kills, in_all) in lost.items():
        kills = f"{to_kills:.0f} s", f"{to_kills / better:.2f}"
        yield NAMES[launcher], str(every), *kills, f"{in_all:.0f} s", f"{1 - in_all / SECONDS:.1%}"
