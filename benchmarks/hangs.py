"""From a hang to the next step under each launcher, with no timeout given to any of them.

The other launchers wait for gloo's timeout of 30 minutes, so all their jobs wait side by side.
"""

import time
from contextlib import ExitStack
from statistics import median

from benchmarks.launchers import Job
from benchmarks.restart import NAMES
from rendezvous.util.text import duration
from tests.monitor.test_early_restarts import PAUSING

KINDS = {
    "A rank is stopped by SIGSTOP": ("stop",),
    "A link drops all packets": ("link",),
    "A rank sleeps": ("sleep",),
}
PATIENCE = 32 * 60


def start(jobs, folder, etcd, launcher, arguments):
    """Return the job once it hangs."""
    if launcher == "ours" and arguments == ("sleep",):
        arguments = (*arguments, "--state")
    job = jobs.enter_context(Job(folder, etcd, launcher, PAUSING, *arguments, is_tuned=False))
    job.add(), job.add()
    job.until_noted("last progress")
    return job


def seconds_lost(job):
    """Return None if the job does not train again in time."""
    [hung] = job.journal("last progress")
    while len(stepped := job.journal("stepped")) < 4:
        if time.monotonic() > hung.time + PATIENCE:
            return None
        time.sleep(1)
    return stepped[3].time - hung.time


def measure(folder, etcd, runs):
    lost = {}
    with ExitStack() as others:
        waiting = {
            (name, launcher): start(others, folder, etcd, launcher, arguments)
            for name, arguments in KINDS.items()
            for launcher in NAMES
            if launcher != "ours"
        }
        for name, arguments in KINDS.items():
            times = []
            for _ in range(runs):
                with ExitStack() as ours:
                    times.append(seconds_lost(start(ours, folder, etcd, "ours", arguments)))
            lost[name, "ours"] = median(times)
            print(f"{name}: {', '.join(map(duration, times))}", flush=True)
        lost |= {case: seconds_lost(job) for case, job in waiting.items()}
    yield "Hang", *NAMES.values(), "Speed-up over the better alternative"
    for name in KINDS:
        times = [lost[name, launcher] for launcher in NAMES]
        cells = (duration(one) if one else f"over {duration(PATIENCE)}" for one in times)
        better = min(one or PATIENCE for one in times[1:])
        yield name, *cells, f"{better / times[0]:.0f}"
