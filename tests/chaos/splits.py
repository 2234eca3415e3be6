"""Split jobs with an embedded etcd in every way: unshare -rn python -m tests.chaos.splits"""

import contextlib
import io
import json
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from elastic_agent.client.job_client import JobClient
from tests.chaos.network import Network
from tests.support.cluster import PUPPET, Cluster, until
from tests.support.partitions import must_train, partitions
from tests.support.processes import is_dead

NODE_LOST = 3
PORT = 29400
AT_ONCE = 7


class SplitJob(Cluster):
    """Two seats. Each node has a network namespace."""

    def __init__(self, folder, network, name):
        super().__init__(folder / name, "")
        self._network, self._name, self.addresses = network, name, {}
        self.policy(timeouts={"node_lost": NODE_LOST}, warm_start=False)

    def add(self, node, via="a"):
        namespace, self.addresses[node] = self._network.add(self._name + node)
        line = ["--agent", "resilient", "--nnodes", 2, "--rdzv-backend", "c10d"]
        line += ["--rdzv-endpoint", f"{self.addresses[via]}:{PORT}", PUPPET]
        agent = self.torchrun(*line, node=node, env={"TEST_NETWORK": namespace})
        agent.says("joined job")

    def split(self, parts):
        self._network.split(*([self._name + node for node in part] for part in parts))

    def mend(self):
        for node in self.addresses:
            self._network.mend(self._name + node)

    def gangs(self, parts):
        """The rounds whose two workers run, and reach each other."""
        rounds = defaultdict(set)
        for worker in self.journal("started"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if not is_dead(psutil.Process(worker.pid)):
                    rounds[worker.master].add(worker.node)
        gangs = [n for n in rounds.values() if len(n) == 2 and any(n <= set(p) for p in parts)]
        assert len(gangs) <= 1, f"two gangs train: {gangs}"
        return gangs

    def status_from(self, node):
        with contextlib.suppress(RuntimeError):
            return JobClient(f"{self.addresses[node]}:{PORT}", "default").status()
        return None


def survive(job, parts, is_host_seated):
    nodes = "".join(sorted("".join(parts)))
    for node in nodes:
        job.add(node)
    job.round(1)
    if not is_host_seated:
        job.order(job.round(1)[0], "sys.exit(1)")
        assert "a" not in job.nodes(2)

    def is_whole(node):
        status = job.status_from(node)
        is_running = status and status["phase"] == "running"  # A waiting job lists its lost seats.
        return is_running and len(status["seats"] + status["spares"]) == len(job.addresses)

    time.sleep(0.5)  # The promise is for agents that all have been counted.
    job.split(parts)
    began = time.monotonic()
    while time.monotonic() - began < 3 * NODE_LOST:
        job.gangs(parts)
        time.sleep(0.1)
    if must_train(parts, 2):
        until(lambda: job.gangs(parts), "one part to train")
    job.mend()
    until(lambda: job.gangs([nodes]) and is_whole("a"), "all to be in one job again")
    if is_taken_over := "has been taken over by the agent" in job.on("a").output:
        job.add("z", via=nodes[-1])
        for node in job.addresses:
            until(lambda node=node: is_whole(node), f"the status from {node}")
    job.finish(*job.agents)
    return is_taken_over


def main():
    shapes = [
        (parts, True) for nodes in ("ab", "abc", "abcd") for parts in partitions(nodes) if parts[1:]
    ]
    shapes += [(["a", "bc"], False), (["ad", "bc"], False)]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network()) as network:
        jobs = [SplitJob(Path(folder), network, f"job{n}") for n in range(len(shapes))]
        with ThreadPoolExecutor(AT_ONCE) as threads:
            runs = [threads.submit(survive, j, *s) for j, s in zip(jobs, shapes, strict=True)]
        for job, shape, run in zip(jobs, shapes, runs, strict=True):
            with contextlib.redirect_stdout(sys.stdout if run.exception() else io.StringIO()):
                job.close()
            print(json.dumps(shape), repr(run.exception()) if run.exception() else "ok")
    assert sum(run.result() for run in runs) >= 4, "too few of the splits have led to a takeover"


if __name__ == "__main__":
    main()
