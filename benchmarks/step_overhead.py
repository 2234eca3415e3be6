"""The training thread's time in the step checks, as a share of the training's."""

from pathlib import Path

from benchmarks.launchers import Job

SCRIPT = Path(__file__).with_name("step_checks.py")
ROWS = {"500 MB": 500, "Tiny": 0}


def measure(folder, etcd, runs):
    yield "State", "Mean time in the checks per step", "Share of a 0.1 s step"
    for name, megabytes in ROWS.items():
        with Job(folder, etcd, "ours", SCRIPT, megabytes) as job:
            job.size = 1
            assert job.add().wait() == 0
            [timed] = job.journal("timed")
        yield name, f"{timed.each * 1e6:.0f} µs", f"{timed.each / 0.1:.2%}"
