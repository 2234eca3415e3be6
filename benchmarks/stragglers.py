"""How often a slow rank is named, and how often one is named that is not slow."""

import time

from benchmarks.launchers import Job
from elastic_agent import JobClient
from tests.support.cluster import UNEVEN, until

WINDOW = 10
WINDOWS = 3
GANGS = {"4 ranks that sleep": ("sleeps", 2), "2 ranks that compute": ("computes", 1)}
FACTORS = (1, 1.5)


def one_run(folder, etcd, how, workers, slow, factor):
    """The ranks that were named, and the window in which the first of them was."""
    with Job(folder, etcd, "ours", UNEVEN, how, slow, factor) as job:
        job.workers = workers
        job.policy(stragglers={"window": WINDOW}, warm_start=False)
        job.start_in_order("a", "b")
        until(lambda: job.status()["progress"]["collectives"])
        client, windows = JobClient(job.endpoint, job.job_id), 0
        time.sleep(WINDOW / 4)
        while windows < WINDOWS and not client.status()["stragglers"]:
            time.sleep(WINDOW)
            windows += 1
        events = [e["message"] for e in client.history()["events"] if e["type"] == "straggler"]
    return [int(message.split()[1]) for message in events], windows


def measure(folder, etcd, runs):
    yield (
        "Job",
        "Step time of the chosen rank",
        "Runs",
        "Runs that reported the chosen rank",
        "Reported in the first window",
        "Runs that reported another rank",
    )
    for name, (how, workers) in GANGS.items():
        for factor in FACTORS:
            right = at_once = wrong = 0
            for run in range(runs):
                slow = run % (2 * workers)
                named, windows = one_run(folder, etcd, how, workers, slow, factor)
                right += slow in named
                at_once += slow in named and windows == 1
                wrong += any(rank != slow for rank in named)
            takes = "Normal" if factor == 1 else f"{factor} times normal"
            yield name, takes, *map(str, (runs, right, at_once, wrong))
