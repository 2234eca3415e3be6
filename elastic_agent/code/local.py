"""The real `CodeAccess`, which uses the disk, the workers and the network."""

import asyncio
import logging
import os
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from elastic_agent.boot._resilient_code.kept import PEER_WRITE_WAIT, on_disk
from elastic_agent.code import Files, FileSet, WorkerNotes, transfer
from elastic_agent.code.exchange import Exchange
from elastic_agent.code.requeue_file import RequeueFile
from elastic_agent.code.working_copy import WorkingCopy
from elastic_agent.process.threads import in_thread
from elastic_agent.runtime.snapshots.channel import WrongKeyError
from rendezvous.agent_port import AgentPort
from rendezvous.job_key import JobKey
from rendezvous.records.base import Endpoint
from rendezvous.util.text import abridged, printable

log = logging.getLogger(__name__)


class LocalCode:
    def __init__(
        self, working_copy: WorkingCopy, requeue_file: RequeueFile | None, *, size: int, key: JobKey
    ) -> None:
        self._disk, self._requeue_file, self._size = working_copy, requeue_file, size
        self._exchange = Exchange()
        self._key, self._server = key, transfer.CodeServer(key)
        self._has_warned_of_key = False
        self.port = 0
        self._names: dict[str, str] = {}  # of the files that were last shown, by real path
        self._current: Files | None = None
        self._written: set[str] = set()
        self._edited: list[str] = []

    def serving(self, port: AgentPort) -> AbstractContextManager[None]:
        """Serve the code to the other agents during the block."""
        self.port = port.number
        return port.serving(transfer.SERVICE, self._server.serve)

    async def read(self, *, also: Collection[str] = (), is_launch: bool = False) -> Files:
        files = await in_thread(partial(self._disk.read, also))
        if is_launch and self._requeue_file and (kept := await in_thread(self._requeue_file.load)):
            # The batch script has run again, and may have made the configuration anew.
            if kept.configuration.digest != files.configuration.digest:
                log.warning("a file that the command line names has changed since the requeue.")
            return replace(files, source=kept.source)
        return files

    async def unhideable_changes(self, files: Files) -> list[str]:
        if not (files.configuration.names or files.source.watched):
            return []
        return await in_thread(partial(self._disk.unhideable_changes, files))

    async def changed_since(self, files: Files, moment: float) -> list[str]:
        return await in_thread(partial(self._disk.changed_since, files, moment))

    async def show(self, files: Files, *, is_first_round: bool) -> dict[str, str]:
        contents = {**files.source.contents, **files.configuration.contents}
        found = await in_thread(partial(self._disk.compare, contents))
        paths = {name: file.real_path for name, file in found.items()}
        self._names = {path: name for name, path in paths.items()}
        edited = [name for name in found if found[name].is_edited and name not in self._written]
        if self._size > 1 and any(
            found[n].changed_at > time.time() - PEER_WRITE_WAIT for n in edited
        ):
            # Delay the message: the writer may be a worker on another node that started sooner.
            asyncio.get_running_loop().call_later(PEER_WRITE_WAIT, self._log_edits, edited)
        else:
            self._log_edits(edited)
        return self._exchange.show(
            {paths[name]: content for name, content in contents.items()},
            names=[os.path.basename(name) for name in contents],
            configuration=[paths[n] for n in files.configuration.contents if not n.endswith(".py")],
            edited=[paths[name] for name in edited],
            unedited=[file.stamp for file in found.values() if not file.is_edited],
            read_at=files.read_at,
            is_first_round=is_first_round,
            has_peers=self._size > 1,
        )

    def news(self, written_elsewhere: Collection[str]) -> WorkerNotes:
        paths = map(self._disk.path_of, set(written_elsewhere) - self._written)
        self._exchange.tell_written(map(os.path.realpath, paths))
        self._written.update(written_elsewhere)
        contents, watched, written = {}, {}, []
        for what, path, content in self._exchange.new_notes():
            name = self._names.get(path) or self._disk.name_of(path)
            if what == "wrote" and name not in self._written:
                self._written.add(name)
                written.append(name)
            elif what == "used" and content is not None:
                contents[name] = content
            elif what == "used" and not os.path.isabs(name):  # Skip outside files: build caches.
                watched[name] = self._disk.digest(name)
        return WorkerNotes(FileSet("", contents, watched), written)

    def offer(self, versions: Mapping[int, Files], current: Files | None, run: str) -> None:
        self._current = current
        self._server.versions, self._server.run = versions, run

    async def fetch(self, server: Endpoint, run: str) -> Mapping[int, Files]:
        try:
            return await in_thread(partial(transfer.fetch, server, self._key, run))
        except WrongKeyError:
            if not self._has_warned_of_key:
                log.warning(
                    "this agent cannot fetch the job's code, as %s has another key. It uses its "
                    "own files for as long as they are the same. %s.",
                    server.address,
                    self._key.how_to_share(server.address),
                )
            self._has_warned_of_key = True
        except OSError as error:
            log.debug("cannot fetch the job's code from %s: %s.", server.address, error)
        return {}

    async def keep_for_requeue(self, files: Files) -> None:
        if self._requeue_file:
            await in_thread(partial(self._requeue_file.save, files))

    def source_of(self, path: str) -> bytes | None:
        """Return the content that a worker would get if it imported `path` now. This blocks."""
        files, name = self._current, self._disk.name_of(os.path.normpath(path))
        name = self._names.get(path) or self._names.get(os.path.realpath(path), name)
        for part in (files.source, files.configuration) if files else ():
            if name in part.contents and name not in self._written:
                return part.contents[name]
        return on_disk(path)

    def close(self) -> None:
        self._exchange.close()

    def _log_edits(self, changed: Collection[str]) -> None:
        edited = [name for name in changed if name not in self._written]
        if edited and edited != self._edited:
            log.info(
                "%s has been edited. The workers run the job's own copy. To deploy the edit, run "
                "`resilient restart`.",
                printable(abridged(edited)),
            )
        self._edited = edited
