"""A busy worker's step time under our agent and under stock.

Noise is many times the 1% that is to be seen. So the workers take short turns on one core, and meet
the same noise. Their agents and other threads have the other cores, as on a real node. A second
stock job shows what difference is left to chance.
"""

import os
import time
from pathlib import Path
from statistics import mean, median

from benchmarks.launchers import Job
from tests.support.cluster import BIN

BUSY = Path(__file__).with_name("busy.py")
FLAGS = {
    "Standard torchrun": [],
    "torchrun-resilient": ["--agent", "resilient"],
    "Standard torchrun again, as a control": [],
}
SECONDS = 30
# By default these move with a process's history, and so does what it pays for its tensors.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def one_run(folder, etcd, shift):
    """Each launcher's seconds a step."""
    core, *others = os.sched_getaffinity(0)
    with Job(folder, etcd, "none") as job:
        for place, (name, flags) in enumerate(FLAGS.items()):
            line = [*flags, "--standalone", "--local-addr", "127.0.0.1", BUSY]
            line += [(place + shift) % len(FLAGS), len(FLAGS)]
            job.execute(BIN / "torchrun", *map(str, line), node=name, env=STEADY_HEAP)
        job.on("torchrun-resilient").says("warm start is ready")
        trainers = {entry.pid for entry in job.until_noted("began", len(FLAGS))}
        for process in job.processes():
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core} if thread.id in trainers else others)
        began = time.monotonic()
        time.sleep(SECONDS)
        turns = [turn for turn in job.journal("turn") if turn.time > began]
    return {name: mean(t.seconds for t in turns if t.node == name) for name in FLAGS}


def measure(folder, etcd, runs):
    found = [one_run(folder, etcd, shift) for shift in range(runs)]
    yield "Launcher", "Step time", "Median ratio to standard torchrun", "Range of the ratio"
    for name in FLAGS:
        ratios = [run[name] / run["Standard torchrun"] for run in found]
        seconds = median(run[name] for run in found)
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        yield name, f"{1000 * seconds:.3f} ms", f"{median(ratios):.3f}", spread
