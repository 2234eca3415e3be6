"""From the loss of a node to the next step, when the job has an embedded etcd."""

import contextlib
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from benchmarks.launchers import Job
from tests.chaos.network import Network
from tests.support.cluster import BIN, ROOT

STEP = Path(__file__).with_name("step.py")
OTHER, SILENT, KILLED = (
    "A node that does not host etcd falls silent",
    "The etcd host falls silent",
    "The etcd host's processes are killed",
)


class JobInNamespaces(Job):
    def __init__(self, folder, network):
        super().__init__(folder, SimpleNamespace(endpoint=""), "ours", STEP)
        self._network = network

    def add(self):
        node = f"{self.folder.name}n{len(self.agents)}"
        namespace, address = self._network.add(node)
        self.endpoint = self.endpoint or f"{address}:29400"
        line = ["nsenter", f"--net={namespace}", BIN / "torchrun", "--agent", "resilient"]
        line += ["--nnodes", "2", "--rdzv-backend", "c10d", *self.job_flags, *self.script]
        agent = self.execute(*line, node=node, env={"GLOO_SOCKET_IFNAME": "eth0"})
        agent.says("joined job")
        return agent


def one_loss(folder, network, what):
    with JobInNamespaces(folder, network) as job:
        first, second, _ = job.add(), job.add(), job.add()
        job.until_noted("stepped", 2)
        job.settle()
        lost = second if what == OTHER else first

        def lose():
            if what != KILLED:
                network.cut(lost.node)
            lost.kill_node()

        return job.seconds_to_next_step(lose)


def measure(folder, etcd, runs):
    line = ["unshare", "-rn", sys.executable, "-m", __name__, folder, str(runs)]
    samples = json.loads(subprocess.run(line, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    yield "Event", "Median time to the next step", "Longest time"
    for what, seconds in samples.items():
        yield what, f"{median(seconds):.2f} s", f"{max(seconds):.2f} s"


def main(folder, runs):
    samples = defaultdict(list)
    with contextlib.closing(Network()) as network:
        for what in [OTHER, SILENT, KILLED] * int(runs):
            samples[what].append(one_loss(Path(folder), network, what))
    print(json.dumps(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
