"""The parent process of a worker or command. No descendant outlives the keeper, or the agent.

The keeper is run as `python -I -S keeper.py CHANNEL AGENT_PID`, or forked from the fork server, so
it imports only the standard library. It is a child subreaper: even a daemonized descendant stays
below it, so when the keeper has no children, everything is gone. The agent's side is
`kept_process`.

There are two exceptions. A *helper* is a process that frees a dead worker's shared memory and then
exits. It gets `HELPER_WAIT` seconds for that before any signal. And after "release" the keeper
kills nothing: it answers "empty", and stays until its descendants have ended by themselves.

The channel carries one JSON array per line. A forked keeper inherits no descriptors from the agent,
so it is first sent those that the program needs.

    from the agent                     to the agent
    ["start", program]                 ["started", pid, keeper's pid]
    ["stop", signal]                   ["unrunnable", reason]
    ["kill"]                           ["ended", returncode, stopped]
    ["send", signal]                   ["agent frozen"]
    ["alive", seconds]                 ["empty", whether the keeper stays]
    ["descriptors", [number, ...]]
    ["release"]

End of file means "kill". So does a missed heartbeat: no new "alive" within the last one's seconds.
"""

import _socket
import ctypes
import fcntl
import json
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False  # importing `typing` would slow every round's start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
PF_EXITING = 0x4
PF_SIGNALED = 0x400

# Fields of /proc/PID/stat, counted from the one after the command's name.
PARENT, GROUP, FLAGS, PENDING = 1, 2, 6, 28

# Signals that are reset to their default action for the program. Python changes the first three,
# and a shell ignores some of the others in an agent that it starts in the background.
RESET = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)

HELPER_WAIT = 5.0  # seconds, counted from when all other descendants are gone
HELPER_POLL = 0.1  # Helpers are polled, as only a direct child's exit raises SIGCHLD.
# Helpers are recognized by their command line. The next round must wait for Python's resource
# tracker, as it may reuse the same names. torch's manager uses random names, and needs 2 s to exit.
TRACKER = b"resource_tracker import main"
MANAGER = b"torch_shm_manager\0"
# The tracker is in the worker's process group, and ignores only these signals.
HARMLESS = (signal.SIGTERM, signal.SIGINT)
NAME = b"resilient-keep"
# A released keeper takes this name, so that the fork server's keeper above it spares it too.
RELEASED = b"resilient-left"

_libc = ctypes.CDLL(None, use_errno=True)


def prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def set_name(name: bytes) -> None:
    """Set the process name that `ps` and `top` show."""
    _libc.prctl(PR_SET_NAME, name, 0, 0, 0)


def stats(directory: str) -> dict[int, list[bytes]]:
    """Read the stat fields of each process in /proc, or of each thread in /proc/PID/task."""
    found = {}
    with suppress(OSError):
        if os.readlink("/proc/self") != str(os.getpid()):
            return {}  # This /proc is another PID namespace's, so its pids are not our processes.
        for name in filter(str.isdigit, os.listdir(directory)):
            with suppress(OSError), open(f"{directory}/{name}/stat", "rb") as file:
                if fields := file.read().rpartition(b")")[2].split():
                    found[int(name)] = fields
    return found


def name_of(pid: int) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
        return file.read().strip()
    return b""


def descendants() -> list[tuple[int, int]]:
    """List (pid, process group) of every descendant, except those below a released keeper."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid, fields in stats("/proc").items():
        children.setdefault(int(fields[PARENT]), []).append((pid, int(fields[GROUP])))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        if name_of(pid) != RELEASED:
            found.extend(children.pop(pid, ()))
    return found


def helper_kind(pid: int) -> bytes | None:
    """Return the kind of helper, if any. A nested keeper counts, as it may have helpers too."""
    if (name := name_of(pid)) in (NAME, RELEASED):
        return name
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        command = file.read()
        return next((word for word in (TRACKER, MANAGER) if word in command), None)
    return None


def is_dying(pid: int) -> bool:
    """Whether a process is already exiting. A core dump or freeing a GPU can take many seconds."""
    threads = stats(f"/proc/{pid}/task").values()
    return bool(threads) and all(
        int(fields[FLAGS]) & (PF_EXITING | PF_SIGNALED)
        or int(fields[PENDING]) & (1 << (signal.SIGKILL - 1))
        for fields in threads
    )


def send(target: int, *signals: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        for number in signals:
            os.kill(target, number)


def kill_group_on_exit(group: int) -> None:
    """Have the kernel SIGKILL a process group when this process ends, even by SIGKILL.

    Closing one end of a pipe raises the other end's I/O signal, and both are closed at our death.
    Unlike the parent-death signal, this reaches the worker's children too.
    """
    for end in os.pipe():
        with suppress(OSError):  # sandboxed kernels may lack it
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def raw(text: str) -> bytes:
    """Arguments and variables travel as Latin-1, which maps any bytes one to one."""
    return text.encode("latin-1")


def execute(program: "dict[str, Any]") -> "NoReturn":
    for number in RESET:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(program["open_files"], hard), hard))
    if program["cwd"]:
        os.chdir(raw(program["cwd"]))
    argv = [raw(word) for word in program["argv"]]
    os.execvpe(argv[0], argv, {raw(k): raw(v) for k, v in program["env"].items()})


def receive(channel: int) -> tuple[bytes, list[int]]:
    """Read data and descriptors from a socket, with `_socket` as `socket` is slow to import."""
    connection = _socket.socket(fileno=channel)
    try:
        data, extras, _, _ = connection.recvmsg(1 << 20, 4096, _socket.MSG_CMSG_CLOEXEC)
    finally:
        connection.detach()
    return data, [fd for _, _, fds in extras for fd in memoryview(fds).cast("i")]


class Keeper:
    def __init__(
        self, channel: int, agent: int | None, launch: "Callable[[dict[str, Any]], NoReturn]"
    ) -> None:
        """`agent` is the agent's pid, or None if the fork server's keeper watches the agent."""
        self.channel = channel
        self.agent = agent
        self.launch = launch
        self.received: list[int] = []
        self.descriptors: dict[int, int] = {}  # the agent's numbers to ours
        self.pid = os.getpid()
        self.unread = b""
        self.listening = True
        self.started = False
        self.worker = 0  # the worker's pid, or 0 once it is reaped and the pid may be reused
        self.signalled = 0  # the worker's process group, once it has been sent the stop signal
        self.stopped = False  # the worker was signalled while it was not already exiting
        # The stop signal, until descendants outside the worker's group have had it too.
        self.pending_signal: int | None = None
        self.killing = False
        self.deadline: float | None = None  # for the agent's next heartbeat
        self.helpers: dict[int, bytes] = {}  # by pid, with the kind of each
        self.helpers_until: float | None = None
        self.is_empty = False  # whether "empty" has been reported
        self.is_released = False

    def run(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # Schedulers signal every process of a job. Only the agent decides what that means.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        set_name(NAME)
        # A fork of the agent may hold the channel open, so EOF alone can miss the agent's death.
        prctl(PR_SET_PDEATHSIG, signal.SIGCHLD)

        events = select.poll()
        events.register(woken, select.POLLIN)
        events.register(self.channel, select.POLLIN)
        while self.update():
            is_polling = self.helpers and (self.killing or self.helpers_until)
            ready = dict(events.poll(1000 * HELPER_POLL if is_polling else self.time_left()))
            # Kill even if a heartbeat has just arrived: the gang has gone on without this agent.
            if self.time_left() == 0:
                self.reap()
                self.report("agent frozen")
                self.killing = True
            if woken in ready:
                os.read(woken, 4096)
            if self.channel in ready and not self.listen():
                events.unregister(self.channel)
                self.lose_agent()
        self.report("empty", False)

    def time_left(self) -> float | None:
        """Return the milliseconds until the agent counts as frozen, or None for no limit."""
        if self.deadline is None or self.killing:
            return None
        return 1000 * min(max(0, self.deadline - time.monotonic()), 3600)

    def update(self) -> bool:
        """Reap and signal descendants as needed. Return whether the keeper must keep running."""
        if self.listening and self.agent not in (None, os.getppid()):
            self.lose_agent()
        if not self.reap():
            return not (self.started or self.killing)
        if self.is_released:
            return True
        if self.killing:
            self.signal_worker(signal.SIGKILL)
        elif self.worker:
            return True
        others = self.scan_descendants()
        if self.killing:
            # A child forked during this pass is missed. Its parent's death brings us back here.
            for pid, _ in others:
                send(pid, signal.SIGKILL)
        elif self.pending_signal is not None:
            for pid, group in others:
                if group != self.signalled:
                    send(pid, self.pending_signal, signal.SIGCONT)
            self.pending_signal = None
        if self.helpers and not others:
            if {*self.helpers.values()} == {RELEASED}:
                return False
            self.wait_for_helpers()
        return True

    def scan_descendants(self) -> list[tuple[int, int]]:
        """Update `helpers`, and return (pid, process group) of every other descendant."""
        found = descendants()
        kinds = {pid: helper_kind(pid) for pid, _ in found if pid != self.worker}
        self.helpers = {pid: kind for pid, kind in kinds.items() if kind}
        return [(pid, group) for pid, group in found if pid not in self.helpers]

    def wait_for_helpers(self) -> None:
        self.helpers_until = self.helpers_until or time.monotonic() + HELPER_WAIT
        is_late = time.monotonic() > self.helpers_until
        for pid, kind in self.helpers.items():
            if kind != RELEASED:
                send(pid, signal.SIGKILL if is_late else signal.SIGCONT)
        if TRACKER not in self.helpers.values() and not self.is_empty:
            self.is_empty = True
            self.report("empty", True)

    def listen(self) -> bool:
        """Handle the agent's messages. Return False at the end of the channel."""
        try:
            data, fds = receive(self.channel)
        except ConnectionError:
            return False
        self.received += fds
        *lines, self.unread = (self.unread + data).split(b"\n")
        for line in lines:
            match json.loads(line):
                case _ if self.is_released:
                    pass
                case ["release"] if not (self.worker or self.killing):
                    self.release()
                case ["descriptors", numbers]:
                    self.descriptors |= {number: self.received.pop(0) for number in numbers}
                case ["start", program]:
                    self.start(program)
                case ["stop", number]:
                    self.stop(number)
                case ["kill"]:
                    self.killing = True
                case ["alive", seconds]:
                    self.deadline = time.monotonic() + seconds
                case ["send", number] if self.worker:
                    send(-self.worker, number)
        return bool(data)

    def stop(self, number: int) -> None:
        self.reap()
        # The keeper has its own session, so if the signal is pending here, it was sent to every
        # process of the job. Do not repeat it: a second one would cut the worker's handler short.
        if number != signal.SIGKILL and signal.sigtimedwait([number], 0):
            self.signal_worker(signal.SIGCONT)
        else:
            self.signal_worker(number, signal.SIGCONT)
            self.pending_signal = number

    def release(self) -> None:
        self.is_released, self.deadline, self.helpers = True, None, {}
        set_name(RELEASED)
        self.report("empty", True)

    def lose_agent(self) -> None:
        self.listening = False
        self.killing = not self.is_released
        # The keeper lives as long as an unkillable child does. Close the agent's stderr, or its
        # reader would never see the end of the file.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def report(self, *message: object) -> None:
        with suppress(ConnectionError):
            os.write(self.channel, json.dumps(message).encode() + b"\n")

    def reap(self) -> bool:
        """Reap exited children, and report the worker's exit. Return whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.worker:
                self.worker = 0
                self.report("ended", os.waitstatus_to_exitcode(status), self.stopped)

    def signal_worker(self, *signals: int) -> None:
        """Signal the worker's process group, but spare any helper that the signal would harm."""
        if not self.worker:
            return
        self.stopped = self.stopped or not is_dying(self.worker)
        self.signalled = self.worker
        if signals[0] == signal.SIGKILL:
            # Kill the worker first: the scan below may block on a child that is stuck in a driver.
            send(self.worker, signal.SIGKILL)
        others = [] if signals[0] in HARMLESS else self.scan_descendants()
        members = [pid for pid, group in others if group == self.worker]
        for target in members if members and self.helpers else [-self.worker]:
            send(target, *signals)

    def start(self, program: "dict[str, Any]") -> None:
        self.started = True
        program["fds"] = [(to, self.descriptors.get(fd, fd)) for to, fd in program["fds"]]
        borrowed = {fd for _, fd in program["fds"]}
        for fd in borrowed:
            os.set_inheritable(fd, False)
        try:
            self.worker = self.fork(program)
        except OSError as error:
            self.report("unrunnable", f"cannot fork: {error.strerror}")
            self.report("ended", 126, False)
        else:
            self.report("started", self.worker, self.pid)
        for fd in borrowed:
            os.close(fd)

    def fork(self, program: "dict[str, Any]") -> int:
        """Return once the child leads a process group, without waiting for a slow exec."""
        wait, proceed = os.pipe()
        try:
            pid = os.fork()
        except OSError:
            os.close(wait)
            os.close(proceed)
            raise
        if pid == 0:
            self.run_child(program, proceed)
        os.close(proceed)
        os.read(wait, 1)
        os.close(wait)
        kill_group_on_exit(pid)
        return pid

    def run_child(self, program: "dict[str, Any]", proceed: int) -> "NoReturn":
        try:
            os.setsid()
            os.close(proceed)
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != self.pid:
                os._exit(126)
            for target, fd in program["fds"]:
                os.dup2(fd, target)
                os.set_inheritable(target, True)
            if program["cpus"]:
                os.sched_setaffinity(0, program["cpus"])
            self.launch(program)
        except Exception as error:
            name = raw(program["argv"][0])[:200].decode(errors="replace")
            self.report("unrunnable", f"{name}: {getattr(error, 'strerror', error)}")
            os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def main() -> None:
    channel, agent = map(int, sys.argv[1:])
    os.set_inheritable(channel, False)
    # If the agent had a standard stream closed, one of our pipes would take its number.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    Keeper(channel, agent, execute).run()
    os._exit(0)  # the agent is waiting, and there is nothing to clean up


if __name__ == "__main__":
    main()
