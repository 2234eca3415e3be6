"""The time inside the resume check's hooks, as a share of the training's."""

from pathlib import Path

from benchmarks.launchers import Job

CHECKED = Path(__file__).with_name("checked.py")
ROWS = {
    "500 MB, the default `overhead`": (500, "0.02"),
    "almost none, the default `overhead`": (0, "0.02"),
    "almost none, `overhead=None`": (0, "null"),
}


def measure(folder, etcd, runs):
    yield "state, with steps of 0.1 s", "steps observed", "in hooks, for each step", "of the time"
    for name, arguments in ROWS.items():
        with Job(folder, etcd, "ours", CHECKED, *arguments) as job:
            job.size = 1
            assert job.add().wait() == 0
            [timed] = job.journal("timed")
        yield name, f"{timed.observed:.0%}", f"{timed.each * 1e6:.0f} µs", f"{timed.share:.3%}"
