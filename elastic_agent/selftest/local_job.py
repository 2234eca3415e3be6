"""A job whose nodes are agents on this machine, started with the real `torchrun`."""

import asyncio
import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path

import psutil

from elastic_agent.embedded_etcd.supervisor import running_etcd
from elastic_agent.runtime.threads import in_thread
from rendezvous.errors import ResilientError
from rendezvous.settings import Settings
from rendezvous.util.net import free_port
from rendezvous.util.text import duration, printable

READ_TIMEOUT = 300.0
_LINES_QUOTED = 15
# Variables that would make the agents part of the job in which this process runs.
_NOT_INHERITED = ("PET_", "SLURM", "KUBERNETES_", "TORCHELASTIC_", "NODE_NAME", "PYTHON_EXEC")


class JobError(ResilientError):
    """The job has not done what was expected of it."""

    def __init__(self, problem: str, job: "LocalJob") -> None:
        self.summary = f"{problem}. Its output is in {job.log}"
        last = "".join(f"\n    {printable(line)}" for line in job.lines[-_LINES_QUOTED:])
        super().__init__(f"{self.summary}, and ends:{last}")


@contextlib.contextmanager
def local_etcd(folder: Path) -> Iterator[str]:
    """Run an etcd on the loopback interface during the block, and yield its endpoint."""
    endpoint = f"127.0.0.1:{(port := free_port())}"
    ready, stop = futures.Future[None](), futures.Future[None]()

    async def serve() -> None:
        settings = Settings("selftest", endpoints=(("127.0.0.1", port),))
        async with running_etcd(str(folder), endpoint, settings, tls=False):
            ready.set_result(None)
            await asyncio.wrap_future(stop)

    # The main thread stays free for the job, as only that thread is interrupted by a signal.
    server = in_thread(lambda: asyncio.run(serve()))
    try:
        futures.wait([ready, server], return_when=futures.FIRST_COMPLETED)
        if server.done():
            server.result()  # This raises the reason why etcd did not start.
        yield endpoint
    finally:
        stop.set_result(None)
        if ready.done():
            server.result()


class LocalJob:
    def __init__(
        self,
        folder: Path,
        script: Sequence[object],
        *,
        endpoint: str | None,
        seats: int,
        workers: int,
        policy: Mapping[str, object] | None = None,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        """The job runs in `folder`, takes the folder's name as its id, and logs to its file `log`.

        Without an etcd `endpoint` the job has one seat. `on_line` is called with each line read.
        """
        folder.mkdir()
        (folder / "policy.json").write_text(json.dumps(policy or {}))
        self.folder, self.log, self._on_line = folder, folder / "log", on_line
        self._script = [str(word) for word in script]
        self._flags = ["--nproc-per-node", str(workers), "--restart-policy", "policy.json"]
        self._flags += ["--local-addr", "127.0.0.1", "--log-dir", "logs"]
        if endpoint:
            self._flags += ["--nnodes", str(seats), "--rdzv-backend", "etcd"]
            self._flags += ["--rdzv-endpoint", endpoint, "--rdzv-id", folder.name]
        else:
            self._flags.append("--standalone")
        self.agents: dict[str, subprocess.Popen[str]] = {}  # by node
        self.lines: list[str] = []  # the output that has been read
        self._unread: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # None: an agent's EOF
        self._open_outputs = 0

    def start(self, node: str) -> None:
        env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--agent", "resilient"]
        self.agents[node] = agent = subprocess.Popen(
            [*torchrun, *self._flags, "--node-name", node, *self._script],
            cwd=self.folder,
            env=env | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._open_outputs += 1
        threading.Thread(target=self._copy_output, args=(agent,), daemon=True).start()

    def read_until(self, is_done: Callable[[], object], what: str) -> None:
        """Read until `is_done`. Raise `JobError` if all agents exit first, or on a timeout."""
        deadline = time.monotonic() + READ_TIMEOUT
        while not is_done():
            if not self._open_outputs:
                raise JobError(f"the job has ended, without {what}", self)
            try:
                line = self._unread.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                line = ""
            if line is None:
                self._open_outputs -= 1
            elif time.monotonic() > deadline:
                raise JobError(f"the job has gone {duration(READ_TIMEOUT)} without {what}", self)
            else:
                self.lines.append(line)
                self._on_line(line)

    def expect(self, pattern: str) -> re.Match[str]:
        """Read up to the next line that matches."""
        first = len(self.lines)

        def match() -> re.Match[str] | None:
            return re.search(pattern, self.lines[-1]) if len(self.lines) > first else None

        self.read_until(match, f"a line with {pattern!r}")
        found = match()
        assert found
        return found

    def until_warm(self) -> None:
        """Wait until every agent has a fork server, or has said why it has none."""

        def count() -> int:
            return sum("warm start is ready" in ln or "no warm start" in ln for ln in self.lines)

        self.read_until(lambda: count() >= len(self.agents), "a warm start on every node")

    def workers_on(self, node: str) -> list[psutil.Process]:
        """Return the agent's descendants, other than its keepers and its fork server."""
        workers = []
        for process in self._descendants(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                workers += [] if process.name().startswith("resilient-") else [process]
        return workers

    def kill_node(self, node: str) -> None:
        descendants = self._descendants(node)
        agent = self.agents.pop(node)
        agent.kill()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        agent.wait()

    def finish(self) -> None:
        """Raise `JobError` unless every agent exits 0."""
        self.read_until(lambda: not self._open_outputs, "its end")
        if any(agent.wait() for agent in self.agents.values()):
            raise JobError("the job has failed", self)

    def close(self) -> None:
        for node in list(self.agents):
            self.kill_node(node)

    def _descendants(self, node: str) -> list[psutil.Process]:
        agent = self.agents[node]
        # Once the agent has been reaped, its pid may belong to another process.
        is_running = agent.poll() is None
        return psutil.Process(agent.pid).children(recursive=True) if is_running else []

    def _copy_output(self, agent: subprocess.Popen[str]) -> None:
        assert agent.stdout
        try:
            with agent.stdout, self.log.open("a", buffering=1) as log:
                for line in agent.stdout:
                    log.write(line)
                    self._unread.put(line.rstrip("\n"))
        finally:
            self._unread.put(None)
