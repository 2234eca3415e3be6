"""The time from a bad step to its verdict, with 500 MB of state on each rank."""

import json
import time
from statistics import median

from benchmarks.launchers import Job
from tests.support.cluster import ROOT, until

SCRIPT = ROOT / "tests" / "support" / "wrong_steps.py"
STEP_SECONDS = 0.1
FLAGS = "--megabytes", 500, "--step-seconds", STEP_SECONDS, "--steps", 10**9
# Each fault with its verdict. The job's action is `skip`, and it has one spare.
FAULTS = {
    "A transient NaN": ({"once": True}, "transient"),
    "A bad batch": ({}, "data_or_model"),
    "A bad node": ({"node": ""}, "hardware"),
}


def one_verdict(job, fault, verdict):
    """Return the seconds to the verdict, those of them in repeated steps, and the restarts."""
    before = job.status()
    step = max(entry.step for entry in job.journal("committed")) + 10
    on_node = {"node": before["seats"][1]["node"]} if "node" in fault else {}
    job.write(
        "faults.json", json.dumps([{"kind": "loss", "step": step, "rank": 1} | fault | on_node])
    )
    (job.folder / "fault-0").unlink(missing_ok=True)

    def given():
        events = json.loads(job.resilient("history", "--json")[1])["events"]
        return next((e for e in events if e.get("step") == step and "verdict" in e), None)

    began = until(lambda: next((e for e in job.journal("fault") if e.step == step), None)).time
    time.sleep(2)  # Looking would take a core from what is measured.
    event = until(given)
    assert event["verdict"] == verdict, event
    ended, rounds = event["time"] - time.time() + time.monotonic(), before["round"]
    repeated = [
        entry
        for entry in job.journal("committed")
        if entry.rank == 0 and rounds < entry.round and entry.time < ended
    ]
    until(lambda: job.journal("committed")[-1].step > step + 40)
    return ended - began, STEP_SECONDS * len(repeated), event["round"] - rounds


def measure(folder, etcd, runs):
    yield "Fault", "Trials", "Time to the verdict", "Without the repeated steps", "Slowest run"
    for name, (fault, verdict) in FAULTS.items():
        with Job(folder, etcd, "ours", SCRIPT, *FLAGS) as job:
            job.policy(bad_steps={"action": "skip"})
            job.write("faults.json", "[]")
            results = []
            for _ in range(runs):
                while len(job.agents) < 3 or not job.status()["spares"]:
                    job.add().says("joined job")
                job.until_noted("committed", 80)
                until(lambda: all(a["warm"] for k in ("seats", "spares") for a in job.status()[k]))
                results.append(one_verdict(job, fault, verdict))
        totals = [total for total, _, _ in results]
        own = [total - repeated for total, repeated, _ in results]
        trials = max(count for _, _, count in results)
        yield name, str(trials), *(f"{s:.1f} s" for s in (median(totals), median(own), max(own)))
