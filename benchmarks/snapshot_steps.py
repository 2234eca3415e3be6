"""What snapshots of 500 MB add to a step that waits, and to one that needs the CPU."""

from statistics import mean, median

from benchmarks.launchers import Job
from benchmarks.recovery import HEAVY, start, steps_at_rest

SECONDS = 15
# The optimizer's speed drifts by more than snapshots cost, so the launchers take turns.
TURNS = 3
EVERY_STEP = "`overhead=None`"
WORKLOADS = {
    ("Waits 0.5 s", "--wait", "0.5"): {
        "Default, replicated": [],
        f"{EVERY_STEP}, replicated": ["--every-step"],
        f"{EVERY_STEP}, sharded": ["--every-step", "--sharded"],
    },
    ("Computes on the CPU", "--compute", "220"): {
        "Default, replicated": [],
        f"{EVERY_STEP}, replicated": ["--every-step"],
    },
}


def steps_of(folder, etcd, launcher, *flags):
    with Job(folder, etcd, launcher, HEAVY, *flags) as job:
        start(job)
        return steps_at_rest(job, SECONDS)


def figures_of(steps, stocks):
    step = mean(one.seconds for one in steps)
    held = mean(one.hooks + one.commit * one.snapshot for one in steps)
    taken = mean(one.snapshot for one in steps)
    return taken, step, step / mean(one.seconds for one in stocks), held / step


def measure(folder, etcd, runs):
    yield (
        "Forward and backward",
        "Snapshots",
        "Steps with a snapshot",
        "Step time",
        "Relative to standard torchrun",
        "Training thread's time in snapshots",
    )
    for (workload, *passes), kinds in WORKLOADS.items():
        turns = {kind: [] for kind in kinds}
        for _ in range(TURNS):
            stocks = steps_of(folder, etcd, "stock", "checkpoints", *passes)
            for kind, flags in kinds.items():
                ours = steps_of(folder, etcd, "ours", "state", *passes, *flags)
                turns[kind].append(figures_of(ours, stocks))
        for kind, figures in turns.items():
            taken, step, ratio, held = map(median, zip(*figures, strict=True))
            yield workload, kind, f"{taken:.0%}", f"{step:.3f} s", f"{ratio:.3f}", f"{held:.2%}"
