"""The step time of Hugging Face's `Trainer` under our agent, with and without `prepare_trainer`."""

import contextlib
import os
import time
from pathlib import Path
from statistics import mean, median

import psutil

from benchmarks.launchers import Job
from benchmarks.recovery import SECONDS, start, steps_at_rest
from benchmarks.steps import STEADY_HEAP
from tests.support.cluster import BIN

GPT = Path(__file__).with_name("gpt.py")
SWAP_EVERY = 0.25


def waiting(folder, etcd):
    """Two seats with 500 MB each. One job runs after the other, as their steps mostly sleep."""
    seconds = []
    for flags in ([], ["--prepared"]):
        with Job(folder, etcd, "ours", GPT, "--waiting", *flags) as job:
            start(job)
            seconds.append(mean(entry.seconds for entry in steps_at_rest(job)))
    return seconds


def computing(folder, etcd, *second_flags):
    """Two jobs of one rank at once. Each has a core with all its processes, and they swap often."""
    jobs, cores = {"first": (), "second": second_flags}, sorted(os.sched_getaffinity(0))[:2]
    with Job(folder, etcd, "none") as job:
        for name, flags in jobs.items():
            line = ["run", "--standalone", "--local-addr", "127.0.0.1", GPT, *flags]
            job.execute(BIN / "resilient", *line, node=name, env=STEADY_HEAP)
        for name in jobs:
            job.on(name).says("warm start is ready")
        families, began = [job.on(name).family() for name in jobs], time.monotonic()
        while time.monotonic() - began < SECONDS:
            cores.reverse()
            for family, core in zip(families, cores, strict=True):
                pin(family, core)
            time.sleep(SWAP_EVERY)
        steps = [entry for entry in job.journal("step") if entry.time - entry.seconds > began]
    return [mean(entry.seconds for entry in steps if entry.node == name) for name in jobs]


def pin(processes, core):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # The fork server may have been replaced.
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):  # A snapshot's thread is short-lived.
                    os.sched_setaffinity(thread.id, {core})


def measure(folder, etcd, runs):
    yield (
        "Workload",
        "Step time without `prepare_trainer`",
        "Step time with `prepare_trainer`",
        "Median ratio",
        "Range of the ratio",
    )
    for title, one_run in {
        "Waits 0.1 s per step, 500 MB of state": lambda: waiting(folder, etcd),
        "Computes on the CPU, 12 MB of state": lambda: computing(folder, etcd, "--prepared"),
        "Control: computes on the CPU, neither job prepared": lambda: computing(folder, etcd),
    }.items():
        found = [one_run() for _ in range(runs)]
        ratios = [second / first for first, second in found]
        yield (
            title,
            *(f"{1000 * median(seconds):.1f} ms" for seconds in zip(*found, strict=True)),
            f"{median(ratios):.3f}",
            f"{min(ratios):.3f} to {max(ratios):.3f}",
        )
