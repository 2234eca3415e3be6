"""A job on this machine: real agents, real workers and a real etcd, with names for nodes."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from elastic_agent.cli.main import main as resilient
from examples.local_etcd import FETCHED
from tests.support.forked import Forked
from tests.support.processes import signal_all

PATIENCE = 120
ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PUPPET = Path(__file__).with_name("puppet.py")
UNEVEN = Path(__file__).with_name("uneven.py")
TRAIN = ROOT / "examples" / "train.py"

needs_fsdp = pytest.mark.skipif(
    metadata.version("torch").startswith("2.6."), reason="its FSDP2 does not run on CPUs"
)

# torch asks DNS for the name of each connection to a store. A resolver that drops some of a burst
# would otherwise stall a round for 5 s, which the tests' timeouts take for a hang.
os.environ.setdefault("RES_OPTIONS", "timeout:1")

_MARK = "TEST_CLUSTER"
_FOREIGN = ("PET_", "SLURM", "TORCHELASTIC_", "KUBERNETES_", "NODE_NAME")


def until(condition, what="the condition"):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"waited in vain for {what}"
        time.sleep(min(0.02 + waited / 10, 0.3))  # Looking takes a core from what is awaited.
    return result


class Agent:
    def __init__(self, node, child, process, log):
        self.node, self.child, self.process, self._log = node, child, process, log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def is_running(self):
        return self.child.poll() is None

    def says(self, pattern):
        """Wait for `pattern` in its output, and return the match."""

        def found():
            was_running = self.is_running
            match = re.search(pattern, self.output)
            assert match or was_running, f"{self.node} has exited without saying {pattern!r}"
            return match

        return until(found, f"{self.node} to say {pattern!r}")

    def wait(self):
        until(lambda: not self.is_running, f"{self.node} to exit")
        return self.child.poll()

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def signal(self, number):
        signal_all([self.process], number)

    def signal_node(self, number):
        signal_all(self.family(), number)

    def kill_node(self):
        self.signal_node(signal.SIGKILL)
        self.wait()


class Cluster:
    """One job. Set `size`, `workers`, `flags` and `script` before the agents that they are for."""

    def __init__(self, folder, endpoint):
        self.folder, self.endpoint = folder, endpoint
        self.job_id = f"job-{uuid.uuid4().hex[:8]}"
        self.size, self.workers = 2, 1
        self.flags, self.conf = [], ""
        self.script = [PUPPET]
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)}
        self.env |= {_MARK: str(folder), "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
        self.env["PATH"] = os.pathsep.join([str(BIN), os.environ["PATH"], str(FETCHED.parent)])
        self.has_zombies = False  # a frozen node's workers outlive their round
        self.agents = []
        (folder / "orders").mkdir(parents=True)
        (folder / "journal").touch()

    def policy(self, **keys):
        (self.folder / "policy.yaml").write_text(yaml.safe_dump(keys))
        self.env["PET_RESTART_POLICY"] = "policy.yaml"

    def opening(self, code):
        """Have every puppet run `code` when it starts."""
        self.write("opening.py", code)

    def puppet_after(self, top):
        """Write a script that begins with `top`, and then is a puppet. Return its path."""
        return self.write(
            "train.py", f"import os, sys\n{top}\nexec(open({str(PUPPET)!r}).read())\n"
        )

    def write(self, name, text):
        path, pending = self.folder / name, self.folder / f"draft-{uuid.uuid4().hex}"
        pending.write_text(textwrap.dedent(text))
        pending.replace(path)
        return path

    @property
    def job_flags(self):
        return [
            "--rdzv-endpoint",
            self.endpoint,
            "--rdzv-id",
            self.job_id,
            "--rdzv-conf",
            self.conf,
        ]

    def arguments(self, *flags):
        return [
            *("--agent", "resilient", "--nnodes", self.size, "--nproc-per-node", self.workers),
            *("--rdzv-backend", "etcd", *self.job_flags, "--local-addr", "127.0.0.1"),
            *(*self.flags, *flags, *self.script),
        ]

    def start(self, node, *flags, env=None):
        """Start an agent of the job."""
        return self.torchrun(*self.arguments(*flags), node=node, env=env)

    def start_in_order(self, *nodes):
        """Start agents one after another. The first is the arbiter, and they sit in this order."""
        agents = []
        for node in nodes:
            agents.append(self.start(node))
            agents[-1].says("joined job")
            until(lambda: self.status()["arbiter"], "an arbiter")
        return agents

    def torchrun(self, *arguments, node="solo", env=None):
        return self.fork("torchrun", *arguments, node=node, env=env)

    def fork(self, *command, node="solo", env=None):
        """Start `torchrun` or `resilient`, with its imports done."""
        log, env = self._place(node, env)
        child = Forked([*map(str, command)], env=env, cwd=self.folder, log=log)
        return self._adopt(Agent(node, child, child.process, log))

    def execute(self, *command, node="solo", env=None, **options):
        """Start any command, as a shell would."""
        log, env = self._place(node, env)
        with log.open("ab") as file:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            defaults["start_new_session"] = True
            child = subprocess.Popen(command, env=env, cwd=self.folder, **defaults | options)
        return self._adopt(Agent(node, child, psutil.Process(child.pid), log))

    def _place(self, node, env):
        log = self.folder / f"agent-{uuid.uuid4().hex[:8]}.log"
        log.touch()
        return log, self.env | {"PET_NODE_NAME": node} | (env or {})

    def _adopt(self, agent):
        self.agents.append(agent)
        return agent

    def on(self, node):
        """The agent that was last started on `node`."""
        return next(agent for agent in reversed(self.agents) if agent.node == node)

    def resilient(self, *words):
        """Run a `resilient` command on this job. Return its exit code and all that it printed."""
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            code = resilient([*words, *self.job_flags])
        return code, output.getvalue()

    def status(self):
        code, output = self.resilient("status", "--json")
        assert code == 0, output
        return json.loads(output)

    def journal(self, what):
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        return [SimpleNamespace(**e) for e in map(json.loads, lines) if e["what"] == what]

    def until_noted(self, what, count=1):
        return until(lambda: len(found := self.journal(what)) >= count and found, f"{count} {what}")

    def round(self, number):
        """Wait for every puppet of a round to start, and return them by rank."""

        def everyone():
            started = [entry for entry in self.journal("started") if entry.round == number]
            return len(started) >= self.size * self.workers and started

        return sorted(until(everyone, f"round {number}"), key=lambda entry: entry.rank)

    def nodes(self, number):
        """The node of each seat in a round."""
        return [worker.node for worker in self.round(number)[:: self.workers]]

    def order(self, worker, code):
        self.write(f"orders/{worker.pid}", code)

    def finish(self, *agents):
        """Let the puppets finish, and check that `agents`, or all that still run, exit 0."""
        agents = agents or [agent for agent in self.agents if agent.is_running]
        (self.folder / "finish").touch()
        assert [agent.wait() for agent in agents] == [0] * len(agents)

    def check_promises(self):
        """What every round of puppets must have seen, whatever the test did."""
        rounds = defaultdict(list)
        for worker in self.journal("started"):
            assert self.has_zombies or not worker.overlaps, f"an old round lived on: {worker}"
            rounds[worker.round, worker.master].append(worker.rank)
        assert all(len(ranks) == len(set(ranks)) for ranks in rounds.values()), "a rank ran twice"

    def processes(self):
        """Every live process that this cluster's agents have started."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == str(self.folder)
        ]

    def close(self):
        """SIGKILL the agents alone. Everything else must go by itself."""
        try:
            for agent in self.agents:
                agent.signal_node(signal.SIGCONT)
                agent.signal(signal.SIGKILL)
                agent.wait()
            until(lambda: not self.processes(), "every process to end")
        finally:
            signal_all(self.processes(), signal.SIGKILL)
            for agent in self.agents:
                print(f"--- {agent.node}, exit {agent.child.poll()} ---\n{agent.output[-20000:]}")
