"""The same job under each launcher."""

import contextlib
import io
import signal
import sys
import time
import uuid

from examples.local_etcd import free_port
from tests.support.cluster import BIN, ROOT, Cluster, until
from tests.support.processes import signal_all

FT_PYTHON = ROOT / ".tools" / "ft" / "bin" / "python"
NODE_LOST = 5


class Job(Cluster):
    """Two seats of one worker. `launcher` is ours, stock or ft."""

    busy_cores = 0  # that the script keeps busy at rest

    def __init__(self, folder, etcd, launcher, *script, is_tuned=True):
        """Without `is_tuned`, no launcher is given any timeout."""
        super().__init__(folder / uuid.uuid4().hex[:8], etcd.endpoint)
        self.launcher, self.script, self._port = launcher, script, free_port()
        self._is_tuned = is_tuned
        if is_tuned:
            self.policy(max_restarts=99, timeouts={"node_lost": NODE_LOST})

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        signal_all(self.processes(), signal.SIGKILL)  # The other launchers leave workers behind.
        with contextlib.redirect_stdout(sys.stderr if kind else io.StringIO()):
            self.close()

    def add(self):
        """Start an agent on a new node."""
        node = f"node{len(self.agents)}"
        if self.launcher == "ours":
            return self.execute(BIN / "torchrun", *map(str, self.arguments()), node=node)
        conf = f"is_host={int(not self.agents)}"
        flags = [
            *("--nnodes", "2", "--nproc-per-node", "1", "--max-restarts", "99"),
            *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{self._port}"),
            *("--rdzv-id", "job", "--local-addr", f"127.0.0.{len(self.agents) + 1}"),
            *("--monitor-interval", "0.1"),
        ]
        if self.launcher == "ft":
            module = "nvidia_resiliency_ext.fault_tolerance.launcher"
            return self.execute(
                FT_PYTHON, "-m", module, *flags, "--rdzv-conf", conf, *self.script, node=node
            )
        # The quickest settings with which it survives these faults.
        if self._is_tuned:
            conf += ",keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=1"
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return self.execute(
            BIN / "torchrun", *flags, "--rdzv-conf", conf, *self.script, node=node, env=env
        )

    def settle(self):
        """Wait until no launcher is busy starting, so that each is measured at rest."""
        if self.launcher == "ours":
            agents = sum(agent.is_running for agent in self.agents)

            def all_are_warm():
                status = self.status()
                return sum(one["warm"] for one in status["seats"] + status["spares"]) == agents

            until(all_are_warm)
        until(self._is_at_rest)

    def _is_at_rest(self):
        def busy():
            return sum(sum(process.cpu_times()[:2]) for process in self.processes())

        before = busy()
        time.sleep(1)
        return busy() - before < 0.7 + self.busy_cores

    def seconds_to_next_step(self, action):
        """From `action` until two new workers have each taken a step."""
        before = len(self.journal("stepped"))
        began = time.monotonic()
        action()
        time.sleep(1)  # Looking would take a core from what is measured.
        return self.until_noted("stepped", before + 2)[-1].time - began
