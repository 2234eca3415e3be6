"""What one snapshot of 500 MB takes from the training thread, and the memory that it all takes."""

import os
import time
from pathlib import Path
from statistics import median

from benchmarks.launchers import Job
from benchmarks.recovery import HEAVY, start
from tests.support.cluster import until

SIZE = 500e6
KINDS = {"Replicated (as in DDP)": [], "Sharded (as in FSDP)": ["--sharded"]}


def shared_memory(agent):
    """The pages that the agent's buffers really have."""
    files = Path(f"/proc/{agent.process.pid}/fd").iterdir()
    return sum(512 * f.stat().st_blocks for f in files if "memfd:snapshot" in os.readlink(f))


def private_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


def copies(folder, etcd, runs, flags):
    """Pairs of a snapshot and the bare copy after it. The first ones also grow the buffers."""
    with Job(folder, etcd, "ours", HEAVY, "state", "--bare-copies", "--every-step", *flags) as job:
        start(job)
        before = job.journal("step")[-1].step

        def pairs():
            found = [e for e in job.journal("step") if e.step > before and hasattr(e, "bare")]
            return len(found) >= 3 * runs and found

        return until(pairs)


def memory(folder, etcd, flags):
    """On one node: its shared memory, its holder's own at rest, and what a save adds to that."""
    with Job(folder, etcd, "ours", HEAVY, "state", "--save-every", "40", *flags) as job:
        start(job)
        agent = job.agents[0]
        [holder] = [process for process in agent.family() if process.name() == "resilient-hold"]
        samples = []
        while len(list(job.folder.glob("ckpt/step-*"))) < 2:
            samples.append(private_memory(holder))
            time.sleep(0.1)
        return shared_memory(agent), min(samples), max(samples) - min(samples)


def measure(folder, etcd, runs):
    yield (
        "State (S = 500 MB per rank)",
        "Training thread held",
        "Plain copy",
        "Median ratio",
        "Shared memory per rank",
        "Extra memory during a save",
        "Idle snapshot server",
    )
    for title, flags in KINDS.items():
        pairs = copies(folder, etcd, runs, flags)
        shared, at_rest, saving = memory(folder, etcd, flags)
        yield (
            title,
            f"{1000 * median(pair.commit for pair in pairs):.1f} ms",
            f"{1000 * median(pair.bare for pair in pairs):.0f} ms",
            f"{median(pair.commit / pair.bare for pair in pairs):.3f}",
            f"{shared / SIZE:.2f} S",
            f"{saving / SIZE:.2f} S",
            f"{at_rest / 2**20:.0f} MiB",
        )
