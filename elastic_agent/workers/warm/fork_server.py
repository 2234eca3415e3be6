"""The agent's end of a fork server (`boot/_resilient_warm/server.py`)."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from elastic_agent.boot._resilient_warm.recorder import is_native
from elastic_agent.process.kept_process import KeptProcess, Program
from elastic_agent.process.streams import Stream
from elastic_agent.process.threads import in_thread
from elastic_agent.workers.warm.recipe import Recipe, SourceOf, edits_preserve_imports
from rendezvous.util.aio import timeout

IMPORT_LIMIT = 900.0
FORK_LIMIT = 5.0

_VARIABLE = "TORCHRUN_RESILIENT_SERVER"


class ColdError(Exception):
    """Workers must start cold. The message says why."""


class ForkServer:
    """One server process. It is unusable after any `ColdError`. Always call `close` or `retire`."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        per_worker: Collection[str],
        source_of: SourceOf,
    ) -> None:
        self.recipe: Recipe | None = None  # the latest recipe that the server was given
        self.skipped: dict[str, str] = {}  # modules that each worker imports itself, and why
        self.late: dict[str, int] = {}  # module counts of imports after the top, by package
        self._argv, self._env, self._per_worker = argv, env, per_worker
        self._source_of = source_of
        self._sources: dict[str, bytes] = {}  # the user's files as they were at the last `learn`
        self._read: set[str] = set()
        self._installed: list[int] = []
        self._channels: list[socket.socket] = []  # to its keepers; each is closed when one ends
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._output = Stream()
        with theirs:
            fds = {1: self._output.inlet, 2: self._output.inlet, theirs.fileno(): theirs.fileno()}
            program = Program(argv, {**env, _VARIABLE: str(theirs.fileno())}, fds)
            self._process = KeptProcess(program)

    async def learn(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._installed = self._installed or await in_thread(lambda: _changed_at(recipe.libraries))
        self._sources = await in_thread(lambda: self._read_sources(recipe.sources))
        texts = [source.decode("latin-1") for source in self._sources.values()]
        message = recipe.model_dump() | {"per_worker": list(self._per_worker), "texts": texts}
        with open(os.memfd_create("recipe"), "w") as file:
            json.dump(message, file)
            file.flush()
            answer = await self._ask(b"learn", file.fileno(), IMPORT_LIMIT)
        self._read, self.skipped, self.late = set(answer["read"]), answer["skipped"], answer["late"]

    async def can_learn(self, recipe: Recipe) -> bool:
        earlier = self.recipe or recipe
        if earlier.sources != recipe.sources and await in_thread(
            lambda: (
                not recipe.edited_files(self._source_of) and not self._edit_that_affects_imports()
            )
        ):
            earlier = earlier.replace(sources={})
        return recipe.extends(earlier, self._has_read)

    async def keepers_for(self, programs: Sequence[Program]) -> list[socket.socket]:
        """Fork a keeper for each program, and return the channels to them. Raises `ColdError`."""
        for program in programs:
            self._check(program)
        channels = []
        with contextlib.ExitStack() as on_failure:
            checking = in_thread(self._check_files)
            checking.add_done_callback(lambda done: done.cancelled() or done.exception())
            for _ in programs:
                ours, theirs = socket.socketpair()
                channels.append(on_failure.enter_context(ours))
                with theirs:
                    await self._ask(b"fork", theirs.fileno(), FORK_LIMIT)
            await checking
            on_failure.pop_all()
        self._channels = [*(c for c in self._channels if c.fileno() >= 0), *channels]
        return channels

    async def retire(self) -> None:
        """Close the server once all workers that were forked from it have ended."""
        try:
            while any(channel.fileno() >= 0 for channel in self._channels):
                await asyncio.sleep(1)
        finally:
            await self.close()

    async def raise_on_exit(self) -> None:
        await self._process.ended()
        raise self._ended()

    async def close(self) -> None:
        """Kill the server, and every worker that was forked from it."""
        try:
            await self._process.stop(signal.SIGKILL, 0)
        finally:
            self._socket.close()
            self._output.close()

    def _read_sources(self, paths: Iterable[str]) -> dict[str, bytes]:
        return {path: self._source_of(path) or b"" for path in paths}

    def _has_read(self, variable: str) -> bool:
        return variable in self._read or is_native(variable)

    def _check(self, program: Program) -> None:
        if list(program.argv) != list(self._argv):
            raise ColdError("each worker has a command line of its own")
        for name in {*program.env, *self._env}:
            if self._has_read(name) and program.env.get(name) != self._env.get(name):
                raise ColdError(f"{name} is read at import, and workers have another value for it")

    def _edit_that_affects_imports(self) -> str | None:
        """Name an edited file, if the edits may have changed what the imports do. This blocks."""
        assert self.recipe
        edited = self._read_sources(self.recipe.edited_files(self._source_of))
        is_harmless = not edited or edits_preserve_imports(self._sources, edited)
        return None if is_harmless else next(iter(edited))

    def _check_files(self) -> None:
        assert self.recipe
        if path := self._edit_that_affects_imports():
            raise ColdError(f"{path} has changed")
        if _changed_at(self.recipe.libraries) != self._installed:
            raise ColdError("packages have been installed or removed")

    async def _ask(self, command: bytes, fd: int, limit: float) -> dict[str, Any]:
        try:
            socket.send_fds(self._socket, [command], [fd])
            async with timeout(limit):
                data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 18)
        except asyncio.TimeoutError:
            raise ColdError("the fork server does not answer") from None
        except OSError:
            data = b""
        if not data:
            raise self._ended()
        answer: dict[str, Any] = json.loads(data)
        if "unfit" in answer:
            raise ColdError(answer["unfit"])
        return answer

    def _ended(self) -> ColdError:
        last_line = self._output.last_line()
        quote = f" (its last output: {last_line})" if last_line else ""
        return ColdError(f"the fork server has died{quote}")


def _changed_at(folders: Sequence[str]) -> list[int]:
    return [os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)]
