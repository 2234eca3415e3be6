"""A real etcd on the endpoint's host, for launch lines that name c10d's or a static store.

Its data is temporary: the agents remember the job, and put it back into a new one.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path

import tenacity

from elastic_agent.embedded_etcd.binary import HOW_TO_GET_ETCD, find_etcd
from elastic_agent.process.kept_process import KeptProcess, Program
from elastic_agent.process.streams import Stream
from rendezvous.errors import UsageError
from rendezvous.records import Job
from rendezvous.settings import JoinRequest, Settings
from rendezvous.store import RefusedError, Snapshot, StoreError, read_until, retry_until_answered
from rendezvous.store.transport import Login
from rendezvous.util.aio import Condition, race, within
from rendezvous.util.net import listen

log = logging.getLogger(__name__)

START_WAIT = 60.0
TAKE_OVER_EVERY = 1.0
VERDICT_WAIT = 45.0  # for the other agents to read the verdict and leave
RULING_WAIT = 10.0  # for them to hear what follows from this agent's leaving


@contextlib.asynccontextmanager
async def hosting(request: JoinRequest) -> AsyncIterator[None]:
    """Run the embedded etcd during the block, if this agent is its host."""
    settings = request.settings
    if settings.is_embedded:
        log.info(
            "the job's record is in an etcd that the agent on %s runs. While that host is down, "
            "restarts wait for it. With --rdzv-backend etcd and an etcd of your own they do not, "
            "and the record outlives the agents.",
            settings.endpoints[0][0],
        )
    if not request.hosts_etcd:
        yield
        return
    supervisor = _Supervisor(settings)
    task = asyncio.create_task(supervisor.supervise())
    try:
        await race(asyncio.shield(task), supervisor.changed.until(lambda: supervisor.is_settled))
        yield
        if supervisor.is_running:
            await _wait_for_other_agents(supervisor.local)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


class _Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._port = settings.endpoints[0][1]
        self.local = _on_loopback(settings, self._port)
        self.is_running = False
        self.is_settled = False  # an etcd runs here, or another agent sees to that
        self.changed = Condition()

    async def supervise(self) -> None:
        """Run until cancelled. Raises `UsageError` if etcd cannot be started the first time."""
        with socket.socket(socket.AF_UNIX) as lock:
            while not (_acquire(lock, self._port) and await self._is_port_free()):
                self._settle()
                await asyncio.sleep(TAKE_OVER_EVERY)
            with _data_folder(self._port) as folder:
                if login := self.local.login:
                    await self._enable_passwords(login, folder)
                await self._keep_running(folder)

    async def _is_port_free(self) -> bool:
        """Return False if an etcd already has the port. Raise if something else has."""
        try:
            listen(self._port).close()
        except OSError as error:
            if self.is_settled or await within(5, _until_it_answers(self.local)):
                return False
            raise UsageError(
                f"cannot listen on port {self._port} for etcd: {os.strerror(error.errno or 0)}. "
                "Give another port in --master-port or --rdzv-endpoint, on every node."
            ) from None
        return True

    async def _enable_passwords(self, login: Login, folder: str) -> None:
        """Turn passwords on while only this machine can connect."""
        with contextlib.closing(listen()) as probe:
            port = probe.getsockname()[1]
        settings = replace(_on_loopback(self.local, port), login=None)
        async with _etcd(folder, f"127.0.0.1:{port}", settings):
            with contextlib.closing(settings.open_transport()) as etcd:
                await etcd.call("auth/role/add", {"name": "root"})
                for user in dict.fromkeys(["root", login.user]):
                    await etcd.call("auth/user/add", {"name": user, "password": login.password})
                    await etcd.call("auth/user/grant", {"user": user, "role": "root"})
                await etcd.call("auth/enable", {})

    async def _keep_running(self, folder: str) -> None:
        def again(state: tenacity.RetryCallState) -> bool:
            error = state.outcome and state.outcome.exception()
            if self.is_settled and isinstance(error, UsageError):
                log.error("%s It is started again.", error)
                return True
            return False

        @tenacity.retry(retry=again, wait=tenacity.wait_exponential(multiplier=0.1, max=10))
        async def run() -> None:
            async with _etcd(folder, f"0.0.0.0:{self._port}", self.local) as ended:
                if not self.is_running:
                    self._announce()
                await ended

        await run()

    def _announce(self) -> None:
        access = "and wants the password from password_file"
        if not self.local.login:
            access = (
                "to anyone who can reach it, as c10d's store is. To require a shared secret, "
                "pass --rdzv-conf password_file=FILE on every node"
            )
        log.info("this agent runs the job's etcd. Port %d is open, %s.", self._port, access)
        self.is_running = True
        self._settle()

    def _settle(self) -> None:
        self.is_settled = True
        self.changed.notify()


@contextlib.asynccontextmanager
async def _etcd(folder: str, address: str, settings: Settings) -> AsyncIterator[asyncio.Task[None]]:
    """Run etcd during the block. Once it answers, yield a task that raises if it ends."""
    if (binary := find_etcd()) is None:
        raise UsageError(
            f"this agent hosts the job's etcd, and there is no `etcd` on PATH. {HOW_TO_GET_ETCD}"
        )
    argv = [
        *(binary, "--data-dir", folder, "--auto-compaction-retention", "1h"),
        *("--listen-client-urls", f"http://{address}"),
        *("--advertise-client-urls", f"http://{address}"),
        *("--listen-peer-urls", "http://127.0.0.1:0"),  # It has no peers.
        *("--heartbeat-interval", "50", "--election-timeout", "250"),
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}
    with contextlib.closing(Stream()) as output:
        process = KeptProcess(Program(argv, env, {1: output.inlet, 2: output.inlet}))

        async def until_it_ends() -> None:
            await process.ended()
            raise UsageError(f"the job's etcd has ended. It last said: {output.last_line()}")

        ended = asyncio.create_task(until_it_ends())
        try:
            if not await within(
                START_WAIT, race(asyncio.shield(ended), _until_it_answers(settings))
            ):
                raise UsageError("the job's etcd does not answer. Check that it is 3.4 or later.")
            yield ended
        finally:
            ended.cancel()
            await process.stop(signal.SIGKILL, 0)


async def _until_it_answers(settings: Settings) -> None:
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(StoreError), wait=tenacity.wait_fixed(0.05)
    )
    async def ask() -> None:
        with contextlib.closing(settings.open_store()) as store, contextlib.suppress(RefusedError):
            await store.read(settings.keys.job)

    await ask()


async def _wait_for_other_agents(settings: Settings) -> None:
    keys = settings.keys

    def is_decided(found: Snapshot) -> bool:
        job = found.readable(keys.job, Job)
        return not (job and job.phase == "restarting")

    async def wait() -> None:
        job = (await retry_until_answered(store.read)(keys.job)).readable(keys.job, Job)
        if job and job.verdict:
            while (await retry_until_answered(store.read)(keys.members, limit=1)).entries:
                # Poll, because a watch would wake once for each of the N agents that leave.
                await asyncio.sleep(0.1)
        elif (await retry_until_answered(store.read)(keys.members, limit=1)).entries:
            await within(RULING_WAIT, read_until(store, keys.job, wanted=is_decided))
            # Agents do not acknowledge a decision, so give them a moment to read it.
            await asyncio.sleep(1)

    with contextlib.closing(settings.open_store()) as store:
        await within(VERDICT_WAIT, wait())


def _on_loopback(settings: Settings, port: int) -> Settings:
    return replace(settings, endpoints=(("127.0.0.1", port),), uses_grpc=False)


def _acquire(lock: socket.socket, port: int) -> bool:
    """Take a lock that the kernel frees when its holder dies, by binding an abstract socket."""
    with contextlib.suppress(OSError):
        lock.bind(f"\0torchrun-resilient-etcd-{port}")
    return bool(lock.getsockname())


@contextlib.contextmanager
def _data_folder(port: int) -> Iterator[str]:
    """Yield a new folder, after removing those that killed agents left, which are not locked."""
    prefix = f"torchrun-resilient-etcd-{port}-"
    for old in Path(tempfile.gettempdir()).glob(f"{prefix}*/lock"):
        with contextlib.suppress(OSError), old.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(old.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder,
        open(f"{folder}/new-lock", "w") as file,
    ):
        fcntl.flock(file, fcntl.LOCK_EX)
        os.rename(file.name, f"{folder}/lock")
        yield f"{folder}/data"
