"""The snapshot server: the agent's child that serves one seat's snapshots for one round.

The buffers belong to the agent and carry their own labels, so the server can simply be killed when
the agent starts another round. Until then it answers other nodes, even after its seat has moved.
`workers.snapshot_server` is the agent's end, and `client` is a worker's.

The server may be started ahead of its round. Until its `Setup` it takes only one message, on a
spare: ["allocate", the arguments of `SpareBuffers`].

    from the agent                  to the agent
    ["setup", a `Setup`'s fields]   ["alive"], every second
    ["stop", seconds, is_unordered] ["grown", bytes]
    ["release"]                     ["state", how many `State`s the script has had]
    ["exited", rank, timeout]       ["folder", rank, the fields of its `SaveOrder`]
    ["prefetch", GPUs]              ["snapshot", step]
                                    ["saving"]
                                    ["saved", step, seconds]
                                    ["failed save", text]
                                    ["no saver", text], if a save cannot even begin
                                    ["warning", text], about a save that has not failed
                                    ["progress"], of the save in a stop, and ["stopped"]
                                    ["last save", rank, error]
                                    ["resume", fields]
                                    ["bad step", fields], ["trial passed", fields]
                                    ["rollback", the restored step, a problem or ""]
                                    ["kept", who saves them, the checkpoints' steps]
                                    ["claim", prefix, owner, rank]
                                    ["exposed", how many seats' copies stay in their domain, which]
"""

import contextlib
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from elastic_agent.runtime.local_channel import LocalChannel, rank_in
from elastic_agent.runtime.snapshot_server import set_up_process
from elastic_agent.runtime.snapshot_server.activity import Activity
from elastic_agent.runtime.snapshot_server.client import NO_STEP_ORDERS, latest_step_for
from elastic_agent.runtime.snapshot_server.prefetch import Prefetch
from elastic_agent.runtime.snapshot_server.service import SnapshotService
from elastic_agent.runtime.snapshot_server.spare_buffers import SpareBuffers
from elastic_agent.runtime.snapshots import numa, peers
from elastic_agent.runtime.snapshots.buffer import is_from_trial, round_of, step_of
from elastic_agent.runtime.snapshots.buffers import Buffers
from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.threads import in_thread

# In a planned stop, the last save waits this much longer for other seats than for their workers.
_LAST_SAVE_WAIT = 10.0
_LONGEST_STOP_WAIT = 60.0
HEARTBEAT_EVERY = 1.0


class Setup(NamedTuple):
    run: str
    seat: int
    secret: str  # for other nodes
    local_address: str  # for this node's workers
    address: str
    failure_domain: str
    shared_node: str  # this node's name, if any node of the job has several seats
    former_servers: list[tuple[str, int]]  # where this seat's snapshots were before it moved
    reached: int
    resume_rules: dict[str, Any]  # the fields of `ResumeRules`, for the workers
    step_rules: dict[str, Any]  # and of `StepRules`
    # The remaining fields are file descriptors.
    for_workers: int | None  # None if this server answers only other nodes
    for_peers: int
    steps: int
    fingerprints: int
    buffers: list[list[int]]  # by local rank


class Server:
    def __init__(self, agent: LocalChannel, setup: Setup) -> None:
        self._agent, self._setup = agent, setup
        self._for_peers = socket.socket(fileno=setup.for_peers)
        self._buffers = [Buffers(fds) for fds in setup.buffers]
        everything = [buffer for buffers in self._buffers for buffer in buffers.all]
        self._memory = Memory(everything, partial(self._report, "grown"))
        self._fingerprints = Fingerprints(setup.fingerprints, len(setup.buffers))
        first_rank = setup.seat * len(self._buffers)
        self._prefetches = [
            Prefetch(
                buffers,
                self._memory,
                self._fingerprints,
                first_rank + local_rank,
                secret=setup.secret,
                may_be_restored=self._may_be_restored,
            )
            for local_rank, buffers in enumerate(self._buffers)
        ]
        self._services: dict[int, SnapshotService] = {}  # by rank
        self._states: Counter[tuple[int, str]] = Counter()  # by rank and script
        self._cpus: dict[int, list[int]] = {}  # of each rank's NUMA node
        self._listeners: dict[int, LocalChannel] = {}  # the workers that wait for orders
        self._activity = Activity()
        self._stopping, self._has_stopped = threading.Lock(), threading.Event()

    def run(self) -> None:
        in_thread(partial(_accept, self._for_peers, self._serve_peer))
        if (for_workers := self._setup.for_workers) is not None:
            in_thread(partial(_accept, socket.socket(fileno=for_workers), self._serve_worker))
        in_thread(self._send_heartbeats)
        while message := self._agent.receive():
            match message:
                case ["stop", seconds, is_unordered]:
                    if is_unordered:
                        in_thread(partial(self._ask_the_other_seats_to_stop, seconds))
                    in_thread(partial(self._stop, seconds))
                case ["release"]:
                    self._order("release")
                case ["exited", rank, timeout]:
                    in_thread(partial(self._after_exit, rank, timeout))
                case ["prefetch", gpus]:
                    for local_rank in range(len(self._buffers)):
                        in_thread(partial(self._prefetch, local_rank, gpus))

    def _prefetch(self, local_rank: int, gpus: list[str]) -> None:
        numa.move_thread_to_gpu(gpus, local_rank)
        self._prefetches[local_rank].run(
            [(host, port) for host, port in self._setup.former_servers]
        )

    def _may_be_restored(self, version: str) -> bool:
        rules = self._setup.step_rules
        return (
            not rules["rollback"]
            and round_of(version) >= rules["rolled_back_in"]
            and step_of(version) <= latest_step_for(rules)
            and not is_from_trial(version, self._setup.resume_rules["undone_version"])
        )

    def _report(self, *message: object) -> None:
        self._agent.send(message)

    def _report_for(self, local_rank: int, kind: str, *details: object) -> None:
        if kind != "snapshot" or local_rank == 0:  # All ranks take the same snapshots.
            self._report(kind, *details)

    def _send_heartbeats(self) -> None:
        while True:
            self._report("alive")
            time.sleep(HEARTBEAT_EVERY)

    def _serve_peer(self, connection: socket.socket) -> None:
        peers.serve(connection, self._setup.secret, self._buffers, self._memory, self._fingerprints)

    def _serve_worker(self, connection: socket.socket) -> None:
        """Answer one call. A worker opens a new connection for each."""
        channel = LocalChannel(connection)
        rank = rank_in(channel.readline(), self._setup.local_address)
        method, *arguments = channel.receive()
        if method == "listen":
            self._listeners[rank] = LocalChannel(connection.dup())
            channel.send({"result": None})
            return
        try:
            if method == "attach":
                welcome, fds = self._attach(rank, *arguments)
                channel.send({"result": welcome}, fds)
                return
            numa.move_thread_to(self._cpus[rank])
            answer = {"result": getattr(self._services[rank], method)(*arguments)}
        except Exception as error:
            answer = {"error": type(error).__name__, "text": str(error)}
        if method == "prepare_saves" and "result" in answer:
            self._report("folder", rank, *arguments)
        if method == "load_saver" and rank % len(self._buffers) == 0:
            in_thread(partial(self._stop_when_asked, self._services[rank]))
        channel.send(answer)

    def _attach(self, rank: int, script: str, cpus: list[int]) -> tuple[dict[str, Any], list[int]]:
        """Serve a new `State`. It gets its own series, so it never sees an earlier one's data."""
        setup, local_rank = self._setup, rank % len(self._buffers)
        if earlier := self._services.get(rank):
            earlier.save_last(True, _LAST_SAVE_WAIT)
        self._states[rank, script] += 1
        self._cpus[rank] = cpus
        series = f"{setup.run}/{script}/{self._states[rank, script]}"
        self._report("state", self._states[rank, script])
        buffers = self._buffers[local_rank]
        self._services[rank] = SnapshotService(
            buffers,
            self._memory,
            series,
            rank,
            report=partial(self._report_for, local_rank),
            activity=self._activity,
            secret=setup.secret,
            former_servers=[(host, port) for host, port in setup.former_servers],
            fingerprints=self._fingerprints,
            undone_update=setup.resume_rules["undone_version"],
            prefetch=self._prefetches[local_rank],
        )
        is_their_state = setup.step_rules["state_number"] == self._states[rank, script]
        welcome = {
            "series": series,
            "contact": [setup.address, self._for_peers.getsockname()[1]],
            "reached": 0 if earlier else setup.reached,
            "local_rank": local_rank,
            "failure_domain": setup.failure_domain,
            "shared_node": setup.shared_node,
            "resume_rules": setup.resume_rules,
            "step_rules": setup.step_rules | ({} if is_their_state else NO_STEP_ORDERS),
        }
        return welcome, [setup.steps, *(buffer.fd for buffer in buffers.own)]

    def _order(self, *order: object) -> list[LocalChannel]:
        listeners = list(self._listeners.values())
        for listener in listeners:
            with contextlib.suppress(OSError):
                listener.send(order)
        return listeners

    def _ask_the_other_seats_to_stop(self, seconds: float) -> None:
        """In an outage of etcd, no arbiter can tell the other seats that this agent must leave."""
        if saves := next((service.saves for service in self._services.values()), None):
            saves.ask_for_a_stop(seconds)

    def _stop_when_asked(self, service: SnapshotService) -> None:
        if service.saves:
            self._stop(service.saves.wait_for_a_stop())

    def _stop(self, seconds: float) -> None:
        if self._stopping.acquire(blocking=False):
            on_progress = partial(self._report, "progress")
            in_thread(partial(self._activity.watch, on_progress, self._has_stopped))
            self._save_for_a_stop(seconds)
            self._has_stopped.set()
            self._report("stopped")

    def _save_for_a_stop(self, seconds: float) -> None:
        """Give the workers up to half of the time to take a last snapshot, and then save it."""
        for_workers = min(seconds / 2, _LONGEST_STOP_WAIT)
        deadline = time.monotonic() + for_workers
        for listener in self._order("stop", for_workers):
            with contextlib.suppress(OSError):
                listener.socket.settimeout(max(0, deadline - time.monotonic()))
                listener.receive()
        timeout = for_workers + _LAST_SAVE_WAIT
        saves = [in_thread(partial(h.save_last, False, timeout)) for h in self._services.values()]
        for save in saves:
            save.exception()

    def _after_exit(self, rank: int, timeout: float | None) -> None:
        self._report("last save", rank, self._services[rank].save_last(True, timeout))


def _accept(listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    def serve_and_close(connection: socket.socket) -> None:
        with connection:
            serve(connection)

    while True:
        try:
            in_thread(partial(serve_and_close, listener.accept()[0]))
        except (OSError, RuntimeError):  # Descriptors or threads have run out for the moment.
            time.sleep(0.1)


def _wait_for_setup(agent: LocalChannel) -> Setup | None:
    allocating = None
    while message := agent.receive():
        if allocating:
            allocating.stop()
        if message[0] == "setup":
            return Setup._make(message[1:])
        allocating = SpareBuffers(*message[1:])
    return None


def _name_process(name: str) -> None:
    """Set the name that `ps` and `top` show."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def main(channel: int) -> None:
    set_up_process()
    _name_process("resilient-next")
    agent = LocalChannel(socket.socket(fileno=channel))
    if setup := _wait_for_setup(agent):
        _name_process("resilient-hold")
        Server(agent, setup).run()
    os._exit(0)  # A thread that is inside torch would abort an ordinary exit.
