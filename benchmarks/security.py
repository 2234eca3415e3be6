"""What the job key, TLS and the shared port cost, beside the last commit that had none of them."""

import compileall
import os
import signal
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.launchers import Job
from examples.local_etcd import free_port
from tests.support.cluster import BIN, ROOT
from tests.support.processes import signal_all

STEP = Path(__file__).with_name("step.py")
BASELINE = "e92c3e5"
KILLS = 3


class EmbeddedJob(Job):
    """The agents run the code in `source`. With an embedded etcd the cost is highest."""

    def __init__(self, folder, etcd, source):
        super().__init__(folder, etcd, "ours", STEP)
        self.endpoint = f"127.0.0.1:{free_port()}"
        self.env["PYTHONPATH"] = str(source)

    def add(self):
        line = [BIN / "torchrun", "--agent", "resilient", "--nnodes", "2", "--rdzv-backend", "c10d"]
        line += [*self.job_flags[:-1], f"is_host={int(not self.agents)}", *self.script]
        return self.execute(*line, node=f"node{len(self.agents)}")


def one_run(job):
    yield "Launch", job.seconds_to_next_step(lambda: (job.add(), job.add()))
    for _ in range(KILLS):
        job.settle()
        pid = job.journal("stepped")[-1].pid
        yield "Worker killed", job.seconds_to_next_step(lambda: os.kill(pid, signal.SIGKILL))  # noqa: B023
    for what, node in (("Node killed, with a spare", "node1"), ("etcd host killed", "node0")):
        job.add().says("joined job")
        job.settle()
        family = job.on(node).family()
        yield what, job.seconds_to_next_step(lambda: signal_all(family, signal.SIGKILL))  # noqa: B023
        job.on(node).kill_node()


def measure(folder, etcd, runs):
    (baseline := folder / "baseline").mkdir()
    packages = ["elastic_agent", "rendezvous"]
    archive = subprocess.check_output(["git", "archive", BASELINE, *packages], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", baseline], input=archive, check=True)
    compileall.compile_dir(baseline, quiet=1)
    samples = defaultdict(lambda: defaultdict(list))
    for run in range(runs):
        for source in (baseline, ROOT) if run % 2 else (ROOT, baseline):
            with EmbeddedJob(folder, etcd, source) as job:
                for what, seconds in one_run(job):
                    print(f"{source.name}: {what}: {seconds:.3f} s", flush=True)
                    samples[what][source].append(seconds)
    yield "Event", "Without the job key and TLS", "With the job key and TLS", "Ratio"
    for what, found in samples.items():
        before, after = median(found[baseline]), median(found[ROOT])
        yield what, f"{before:.3f} s", f"{after:.3f} s", f"{after / before:.2f}"
