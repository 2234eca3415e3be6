"""Connects a worker to its `SnapshotService`, in the snapshot server or in the worker itself."""

import contextlib
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.errors import HolderLostError, NoRoomError, PeerLostError
from elastic_agent.runtime.local_channel import LocalChannel
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.snapshot_server.service import SnapshotService
from elastic_agent.runtime.snapshots.buffers import Buffers
from elastic_agent.runtime.snapshots.memory import Memory

STEP_BYTES = 8  # per local rank, in the shared memory from which the agent reads its step

# The fields of `StepRules` that are about one particular `State`, if there is nothing to say.
NO_STEP_ORDERS: dict[str, Any] = {
    "trial": None,
    "skipped": [],
    "rollback": None,
    "doubtful": None,
    "raised_after": 0,
}

_ERRORS = {error.__name__: error for error in (NoRoomError, PeerLostError)}
# These calls have no timeout, since a disk or a network may take longer than any rank waits for
# another. A transfer is limited by its progress instead, in `state.transfers`.
_UNLIMITED = ("attach", "save", "save_last", "listen", "fetch", "send_copy")


def latest_step_for(step_rules: Mapping[str, Any]) -> float:
    """Return the newest step that may be restored. A bad step's trial may ask for an older one."""
    trial = step_rules["trial"]
    return math.inf if not trial or trial["restores"] is None else int(trial["restores"])


def _show_warnings(kind: str, *details: object) -> None:
    if kind in ("failed save", "no saver", "warning"):
        notice(f"warning: {details[0]}.")


class Attachment:
    """One `State`'s buffers and snapshot service. This base class works without our agent."""

    is_the_agents = False
    series = ""
    reached = 0  # the last step that the job is known to have committed
    contact: list[Any] | None = None  # where other nodes reach the snapshot server
    failure_domain = ""
    shared_node = ""  # this node's name, if any node of the job has several seats

    def __init__(self) -> None:
        self.rank = 0
        # The fields of `ResumeRules` that also apply without an agent.
        self.resume_rules: dict[str, Any] = {"version": 0, "trial_until": 0, "undone_steps": []}
        self.resume_rules |= {"faults": 0, "trained": 0.0}
        self.step_rules: dict[str, Any] = {"is_checked": True, "compares_replicas": False}
        self.step_rules |= NO_STEP_ORDERS
        self._own([os.memfd_create("snapshot") for _ in range(2)])
        self.buffers = Buffers(self._fds)
        self.snapshot_server = SnapshotService(
            self.buffers,
            Memory(self.buffers.all),
            self.series,
            self.rank,
            report=_show_warnings,
        )

    def committed(self, step: int) -> None:
        """Tell the agent the step, in a way that works even if this process is killed next."""

    def cut_off(self) -> None:
        """Wake every thread that waits for the snapshot server. Any thread may call this."""

    def close(self) -> None:
        self.buffers.unmap()
        self._close_descriptors()

    def _own(self, fds: list[int]) -> None:
        """Close `fds` also if a failed `State` is just dropped, but not at exit, when saves run."""
        self._fds = fds
        self._close_descriptors = weakref.finalize(self, lambda: list(map(os.close, fds)))
        self._close_descriptors.atexit = False


class AgentAttachment(Attachment):
    is_the_agents = True

    def __init__(self, address: str, timeout: float) -> None:
        self.rank, self._address, self._timeout = int(os.environ["RANK"]), address, timeout
        self._lock = threading.Lock()
        self._channels: set[LocalChannel] = set()
        self._is_cut_off = False
        self._own([])
        self.snapshot_server = cast(SnapshotService, _Proxy(self._call))

    def attach(self, cpus: Sequence[int]) -> None:
        """Raise `ConnectionRefusedError` if the agent cannot be reached from this process."""
        welcome = self._call("attach", os.path.basename(sys.argv[0])[-255:], cpus)
        self.series, self.contact, self.reached = (
            welcome[name] for name in ("series", "contact", "reached")
        )
        self.resume_rules, self.shared_node = welcome["resume_rules"], welcome["shared_node"]
        self.step_rules, self.failure_domain = welcome["step_rules"], welcome["failure_domain"]
        self._step_at = STEP_BYTES * welcome["local_rank"]
        self.buffers = Buffers(self._fds[1:])

    def committed(self, step: int) -> None:
        os.pwrite(self._fds[0], step.to_bytes(STEP_BYTES, "big"), self._step_at)

    def listen(self) -> LocalChannel:
        """Return the channel on which the orders for a planned stop arrive."""
        with contextlib.ExitStack() as on_failure:
            channel = LocalChannel.connect(self._address, self.rank)
            on_failure.callback(channel.close)
            self._ask(channel, "listen")
            on_failure.pop_all()
        return channel

    def cut_off(self) -> None:
        with self._lock:
            self._is_cut_off = True
            for channel in self._channels:
                channel.shut_down()

    def _call(self, method: str, *arguments: object) -> Any:
        with contextlib.closing(LocalChannel.connect(self._address, self.rank)) as channel:
            return self._ask(channel, method, *arguments)

    def _ask(self, channel: LocalChannel, method: str, *arguments: object) -> Any:
        # The server's own wait for a peer ends first, and has the better message.
        channel.socket.settimeout(None if method in _UNLIMITED else 2 * self._timeout + 60)
        with self._lock:
            if self._is_cut_off:
                raise HolderLostError("the round is over")
            self._channels.add(channel)
        try:
            channel.send([method, *arguments])
            answer = channel.receive(self._fds)
        except OSError as error:
            raise HolderLostError(f"the agent's snapshot server has failed ({error})") from None
        finally:
            with self._lock:
                self._channels.remove(channel)
        if answer is None:
            raise HolderLostError("the agent's snapshot server has died. The agent's log says how")
        if "error" in answer:
            raise _ERRORS.get(answer["error"], HolderLostError)(answer["text"])
        return answer["result"]


class _Proxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


def attach(timeout: float, cpus: Sequence[int]) -> Attachment:
    """The rank's buffers are allocated on the NUMA node of `cpus`."""
    if address := worker_handle().snapshot_server:
        attachment = AgentAttachment(address, timeout)
        try:
            attachment.attach(cpus)
        except ConnectionRefusedError:  # A wrapper script has changed the network namespace.
            notice("warning: this worker cannot reach its agent, so only checkpoints outlive it.")
        else:
            return attachment
    return Attachment()
