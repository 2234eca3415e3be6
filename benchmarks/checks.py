"""The time inside the resume check's hooks, as a share of the training's."""

from pathlib import Path

from benchmarks.launchers import Job

CHECKED = Path(__file__).with_name("checked.py")
ROWS = {
    "500 MB, default `overhead`": (500, "0.02"),
    "Tiny, default `overhead`": (0, "0.02"),
    "Tiny, `overhead=None`": (0, "null"),
}


def measure(folder, etcd, runs):
    yield "State", "Steps fingerprinted", "Mean time in hooks per step", "Share of training time"
    for name, arguments in ROWS.items():
        with Job(folder, etcd, "ours", CHECKED, *arguments) as job:
            job.size = 1
            assert job.add().wait() == 0
            [timed] = job.journal("timed")
        yield name, f"{timed.observed:.0%}", f"{timed.each * 1e6:.0f} µs", f"{timed.share:.3%}"
