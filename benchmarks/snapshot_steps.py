"""What snapshots of 500 MB add to a step that waits, and to one that needs the CPU."""

from statistics import mean

from benchmarks.launchers import Job
from benchmarks.recovery import HEAVY, start, steps_at_rest

SECONDS = 25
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
        stock = mean(one.seconds for one in steps_of(folder, etcd, "stock", "checkpoints", *passes))
        for kind, flags in kinds.items():
            steps = steps_of(folder, etcd, "ours", "state", *passes, *flags)
            step = mean(one.seconds for one in steps)
            held = mean(one.hooks + one.commit * one.snapshot for one in steps)
            taken = mean(one.snapshot for one in steps)
            cells = f"{taken:.0%}", f"{step:.3f} s", f"{step / stock:.3f}", f"{held / step:.2%}"
            yield workload, kind, *cells
