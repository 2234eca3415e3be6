"""Running a real etcd as a child, and starting it again if it ends.

Its data is temporary: the agents remember the job, and put it back into a new one.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path

import tenacity

from elastic_agent.embedded_etcd.binary import HOW_TO_GET_ETCD, find_etcd
from elastic_agent.process.kept_process import KeptProcess, Program
from elastic_agent.process.streams import Stream
from rendezvous.errors import UsageError
from rendezvous.settings import Settings
from rendezvous.store import RefusedError, Store, StoreError
from rendezvous.util.aio import race, within
from rendezvous.util.net import free_port

log = logging.getLogger(__name__)

START_WAIT = 60.0

# Writes what a new etcd is to have before any agent can reach it.
Fill = Callable[[Store], Awaitable[None]]


async def run_etcd(
    settings: Settings, port: int, on_start: Callable[[], object], fill: Fill | None = None
) -> None:
    """Run an etcd on `port` until cancelled. Raises `UsageError` if its first start fails."""
    has_started = False

    def again(state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        if has_started and isinstance(error, UsageError):
            log.error("%s It is started again.", error)
            return True
        return False

    @tenacity.retry(retry=again, wait=tenacity.wait_exponential(multiplier=0.1, max=10))
    async def run(folder: str) -> None:
        nonlocal has_started
        async with _etcd(folder, f"0.0.0.0:{port}", on_loopback(settings, port)) as ended:
            if not has_started:
                has_started = True
                _announce(settings, port)
                on_start()
            await ended

    with _data_folder(settings.endpoints[0][1]) as folder:
        if settings.login or fill:
            await _prepare(settings, folder, fill)
        await run(folder)


async def _prepare(settings: Settings, folder: str, fill: Fill | None) -> None:
    """Fill the etcd and turn passwords on, while only this machine can connect."""
    port, login = free_port(), settings.login
    local = replace(on_loopback(settings, port), login=None)
    async with _etcd(folder, f"127.0.0.1:{port}", local):
        if fill:
            with contextlib.closing(local.open_store()) as store:
                await fill(store)
        if login:
            with contextlib.closing(local.open_transport()) as etcd:
                await etcd.call("auth/role/add", {"name": "root"})
                for user in dict.fromkeys(["root", login.user]):
                    await etcd.call("auth/user/add", {"name": user, "password": login.password})
                    await etcd.call("auth/user/grant", {"user": user, "role": "root"})
                await etcd.call("auth/enable", {})


def _announce(settings: Settings, port: int) -> None:
    access = "and wants the password from password_file"
    if not settings.login:
        access = (
            "to anyone who can reach it, as c10d's store is. To require a shared secret, "
            "pass --rdzv-conf password_file=FILE on every node"
        )
    log.info("this agent runs the job's etcd. Port %d is open, %s.", port, access)


def _is_for_etcd(variable: str) -> bool:
    """Other ETCD_ variables would override its flags, and a proxy would get its calls to itself."""
    is_its_own = variable.startswith("ETCD_") and variable != "ETCD_UNSUPPORTED_ARCH"
    return not (is_its_own or variable.lower().endswith("_proxy"))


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
    env = {name: value for name, value in os.environ.items() if _is_for_etcd(name)}
    with contextlib.closing(Stream()) as output:
        process = KeptProcess(Program(argv, env, {1: output.inlet, 2: output.inlet}))

        async def until_it_ends() -> None:
            await process.ended()
            raise UsageError(f"the job's etcd has ended. It last said: {output.last_line()}")

        ended = asyncio.create_task(until_it_ends())
        try:
            if not await within(
                START_WAIT, race(asyncio.shield(ended), until_it_answers(settings))
            ):
                raise UsageError("the job's etcd does not answer. Check that it is 3.4 or later.")
            yield ended
        finally:
            ended.cancel()
            await process.stop(signal.SIGKILL, 0)


async def until_it_answers(settings: Settings) -> None:
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(StoreError), wait=tenacity.wait_fixed(0.05)
    )
    async def ask() -> None:
        with contextlib.closing(settings.open_store()) as store, contextlib.suppress(RefusedError):
            await store.read(settings.keys.job)

    await ask()


def on_loopback(settings: Settings, port: int) -> Settings:
    return replace(settings, endpoints=(("127.0.0.1", port),), uses_grpc=False)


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
