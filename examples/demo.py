"""Train on three "nodes" of this machine, kill a worker and then a node, and compare the weights.

Exits 0 only if they are bit-identical to those of a run that nothing disturbed.
"""

import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from local_etcd import LocalEtcd

BIN = Path(sys.executable).parent
TRAIN = Path(__file__).with_name("train.py")
PATIENCE = 300
# Other lines, such as the tracebacks of ranks that saw their peer die, are kept for a failure.
WORTH_SHOWING = re.compile(r"\[resilient |step \d+|\d+ ranks on |final weights")


class Job:
    def __init__(self, name: str, etcd: LocalEtcd, folder: Path, pause: float) -> None:
        self._flags = ["--rdzv-endpoint", etcd.endpoint, "--rdzv-id", name]
        self._script = [TRAIN, "--checkpoint-dir", folder / name, "--pause", str(pause)]
        self._script += ["--steps", "600", "--save-every", "40"]
        self._lines: queue.Queue[str] = queue.Queue()
        self._all_lines: list[str] = []
        self.agents: dict[str, subprocess.Popen[str]] = {}

    def start(self, node: str) -> None:
        command = [
            *(BIN / "torchrun", "--agent", "resilient", "--nnodes", "2:2", "--nproc-per-node", "2"),
            *("--rdzv-backend", "etcd", *self._flags),
            *("--node-name", node, "--local-addr", "127.0.0.1", *self._script),
        ]
        self.agents[node] = agent = subprocess.Popen(
            command,
            env=os.environ | {"OMP_NUM_THREADS": "1", "SHARE_GPUS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        threading.Thread(target=self._read, args=(agent,), daemon=True).start()

    def _read(self, agent: subprocess.Popen[str]) -> None:
        for line in agent.stdout or ():
            self._all_lines.append(line)
            self._lines.put(line)

    def show_until(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + PATIENCE
        with contextlib.suppress(queue.Empty):
            while True:
                line = self._lines.get(timeout=max(0, deadline - time.monotonic()))
                if WORTH_SHOWING.match(line):
                    print("   ", line, end="", flush=True)
                if match := re.search(pattern, line):
                    return match
        sys.exit(f"{''.join(self._all_lines)}\nNothing matched {pattern!r} in {PATIENCE} s.")

    def node_in_seat(self, seat: int) -> str:
        status = subprocess.check_output([BIN / "resilient", "status", "--json", *self._flags])
        return str(json.loads(status)["seats"][seat]["node"])

    def kill_a_worker(self, node: str) -> None:
        descendants = psutil.Process(self.agents[node].pid).children(recursive=True)
        next(p for p in descendants if not p.name().startswith("resilient-")).kill()

    def kill_node(self, node: str) -> None:
        agent = self.agents.pop(node)
        for process in [agent, *psutil.Process(agent.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        agent.wait()

    def finish(self) -> str:
        weights = self.show_until(r"final weights: (\w+)")[1]
        for _ in self.agents:
            self.show_until("the job (succeeded|failed)")
        if any(agent.wait(PATIENCE) for agent in self.agents.values()):
            sys.exit(f"{''.join(self._all_lines)}\nAn agent did not exit 0.")
        return weights

    def close(self) -> None:
        for agent in self.agents.values():
            agent.kill()
            agent.wait()


def say(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def undisturbed(job: Job) -> str:
    say("First a run without faults: 2 nodes of 2 workers.")
    for node in ("node-a", "node-b"):
        job.start(node)
    return job.finish()


def disturbed(job: Job) -> str:
    say("Now the same job on 3 nodes: two train, and one is a spare.")
    for node in ("node-a", "node-b", "node-c"):
        job.start(node)
    for _ in job.agents:
        job.show_until("warm start is ready")
    job.show_until("saved")

    node = job.node_in_seat(1)
    say(f"SIGKILL to one worker on {node}.")
    job.kill_a_worker(node)
    job.show_until("resuming at")
    job.show_until("saved")

    node = job.node_in_seat(0)
    say(f"SIGKILL to every process on {node}, which has rank 0 and hosts the workers' store.")
    job.kill_node(node)
    job.show_until("resuming at")
    return job.finish()


def main() -> int:
    weights = []
    with tempfile.TemporaryDirectory() as folder, LocalEtcd(Path(folder, "etcd")) as etcd:
        for story, pause in ((undisturbed, 0.0), (disturbed, 0.05)):
            with contextlib.closing(Job(story.__name__, etcd, Path(folder), pause)) as job:
                weights.append(story(job))
    same = weights[0] == weights[1]
    say("The weights are bit-identical." if same else "The weights DIFFER.")
    print(f"    without faults   {weights[0]}\n    after two kills  {weights[1]}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
