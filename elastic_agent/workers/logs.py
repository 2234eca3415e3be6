"""Routes each worker's output to files and the console, as torchrun's logging flags say."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import Template

from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing import LogsSpecs

from elastic_agent.process.sinks import Sink, open_console
from elastic_agent.process.streams import FilteredOutlet, Outlet, Stream
from elastic_agent.workers.log_files import Envs, ErrorFile, LogFiles
from elastic_agent.workers.tracebacks import OnceOutlet, Tracebacks

log = logging.getLogger(__name__)

_STREAMS = ("stdout", "stderr")


@dataclass(frozen=True)
class WorkerLogs:
    open_stdout: Callable[[], Stream]
    open_stderr: Callable[[], Stream]
    error_file: ErrorFile

    def save(self, name: str, text: str) -> str | None:
        """Write a file beside the error file, and return its path. This blocks."""
        if self.error_file.path is None:
            return None
        path = Path(self.error_file.path).with_name(name)
        path.write_text(text, errors="replace")
        return str(path)


class Logs:
    """The consoles, which last as long as the agent, and the files of one round at a time."""

    def __init__(self, spec: WorkerSpec, specs: LogsSpecs, prefix_template: str | None) -> None:
        self.tracebacks = Tracebacks()
        self._role = spec.role
        self._needles = {
            stream: [*map(os.fsencode, needles)]
            for stream in _STREAMS
            if (needles := getattr(spec, f"duplicate_{stream}_filters", None))
        }
        self._log_files = LogFiles(specs, list(self._needles))
        self._template = Template(prefix_template or "[${role_name}${local_rank}]:")
        self._consoles = dict(zip(_STREAMS, open_console(), strict=True))
        self._files: list[Sink] = []  # of any round, while they may have output to write

    def open_round(
        self, envs: Envs, stack: ExitStack, shortens_repeats: Callable[[], bool]
    ) -> list[WorkerLogs]:
        """Open a round's files, which `stack` closes. This blocks, and adds variables to `envs`."""
        files = self._log_files.open(envs)
        stack.callback(files.close)
        places, sinks = files.places, files.sinks
        envs.update(files.envs)
        self._files = [*(sink for sink in self._files if not sink.closed), *sinks.values()]

        def to_console(stream: str, prefix: bytes = b"") -> Outlet:
            if stream == "stdout":
                return Outlet(self._consoles[stream], prefix)
            return OnceOutlet(self._consoles[stream], prefix, self.tracebacks, shortens_repeats)

        def route(stream: str, local_rank: int) -> Callable[[], Stream]:
            console = self._consoles[stream]
            path = getattr(places, f"{stream}s").get(local_rank)
            if not path:
                terminal = console.fd if console.is_terminal else None
                return partial(Stream, [to_console(stream)], terminal)
            outlets = [Outlet(sinks[path])] if path in sinks else []
            if local_rank in getattr(places, f"tee_{stream}s"):
                prefix = self._prefix(envs[local_rank]["RANK"], local_rank)
                outlets.append(to_console(stream, prefix))
                if filtered := sinks.get(getattr(places, f"filtered_{stream}", "")):
                    outlets.append(FilteredOutlet(filtered, prefix, self._needles[stream]))
            return partial(Stream, outlets)

        return [
            WorkerLogs(route("stdout", i), route("stderr", i), ErrorFile(places.error_files.get(i)))
            for i in envs
        ]

    async def flushed(self) -> None:
        for sink in (*self._files, *self._consoles.values()):
            await sink.flushed()

    def close(self) -> None:
        """Block until all is written, giving up on any sink that stalls."""
        for sink in (*self._files, *dict.fromkeys(self._consoles.values())):
            sink.close()
            if not sink.join():
                log.warning(
                    "%s takes no more output, so the workers' last lines are lost.", sink.name
                )

    def _prefix(self, rank: str, local_rank: int) -> bytes:
        names = {"role_name": self._role, "rank": rank, "local_rank": local_rank}
        return os.fsencode(self._template.safe_substitute(names, hostname=socket.gethostname()))
