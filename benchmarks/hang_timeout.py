"""From the last progress of a job that hangs to its next round, with a duration as the limit."""

import json
from statistics import median

from benchmarks.launchers import Job
from tests.monitor.test_hangs import SCRIPT

HANG = 5
KINDS = {
    "One rank sleeps": ("sleep", 1),
    "One rank holds the GIL": ("gil", 2),
    "One rank is stopped by SIGSTOP": ("stop", 3),
    "One rank never reaches `init_process_group`": ("init", 0),
    "One rank never exits": ("exit", 2),
    "All ranks are stuck outside a collective": ("sleep", None),
}


def measure(folder, etcd, runs):
    hangs = [("sleep", 0), *[*KINDS.values()] * runs]  # The first gives the fork servers time.
    with Job(folder, etcd, "ours", "hang.py", json.dumps(hangs), 600, 0, 0) as job:
        job.write("hang.py", SCRIPT)
        job.workers = 2
        job.policy(timeouts={"hang": HANG}, max_restarts="unlimited")
        agents = [job.add(), job.add()]
        for number in range(len(hangs)):
            agents[0].says(f"round {number + 1} ended")
        assert [agent.wait() for agent in agents] == [0, 0]
        stuck, began = (
            {entry.round: entry.time for entry in job.journal(what)}
            for what in ("last progress", "began")
        )
    yield f"Hang, with a timeout of {HANG} s", "Median time to restart", "Longest time"
    for place, name in enumerate(KINDS):
        rounds = range(2 + place, len(hangs) + 1, len(KINDS))
        seconds = [began[round_ + 1] - stuck[round_] for round_ in rounds]
        yield name, f"{median(seconds):.1f} s", f"{max(seconds):.1f} s"
