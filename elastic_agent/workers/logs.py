"""Where each worker's output goes, as torchrun's logging flags say."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from string import Template

from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs

from elastic_agent.process.sinks import Sink, open_console, open_file
from elastic_agent.process.streams import FilteredOutlet, Outlet, Stream
from elastic_agent.workers.errorfile import ErrorFile

_RUN_ID = "TORCHELASTIC_RUN_ID"
_STALL_TIMEOUT = 5.0


@dataclass(frozen=True)
class Route:
    outlets: Sequence[Outlet]
    terminal: int | None = None

    def open(self) -> Stream:
        return Stream(self.outlets, self.terminal)


@dataclass(frozen=True)
class WorkerLogs:
    stdout: Route
    stderr: Route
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
        self._spec = spec
        self._specs = specs
        self._template = Template(prefix_template or "[${role_name}${local_rank}]:")
        self._consoles = dict(zip(("stdout", "stderr"), open_console(), strict=True))
        self._files: list[Sink] = []  # all that may still have something to write

    def open_round(self, envs: dict[int, dict[str, str]], stack: ExitStack) -> list[WorkerLogs]:
        """Make a round's files, which `stack` closes. This blocks, and adds to `envs`."""
        self._files = [sink for sink in self._files if not sink.closed]
        files: dict[str, Sink] = {}

        def file(path: str) -> Sink:
            if path not in files:
                files[path] = open_file(path)
                self._files.append(files[path])
                stack.callback(files[path].close)
            return files[path]

        def route(stream: str, local_rank: int) -> Route:
            console = self._consoles[stream]
            path = getattr(places, f"{stream}s").get(local_rank)
            if not path:
                return Route([Outlet(console)], console.fd if console.is_terminal else None)
            outlets = [] if path == os.devnull else [Outlet(file(path))]
            if local_rank in getattr(places, f"tee_{stream}s"):
                prefix = self._prefix(envs[local_rank]["RANK"], local_rank)
                outlets.append(Outlet(console, prefix))
                needles = getattr(self._spec, f"duplicate_{stream}_filters", None)
                if needles and (digest := getattr(places, f"filtered_{stream}", "")):
                    outlets.append(
                        FilteredOutlet(file(digest), prefix, [*map(os.fsencode, needles)])
                    )
            return Route(outlets)

        places = self._reify(envs)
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
            sink.join(_STALL_TIMEOUT)

    def _reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        # A LogsSpecs makes a directory of the id as it is, and an id may be any text.
        job_id = envs[0][_RUN_ID]
        name = _file_name(job_id)
        for env in envs.values():
            env[_RUN_ID] = name
        places = self._specs.reify(envs)
        for env in envs.values():
            if env.get(_RUN_ID) == name:
                env[_RUN_ID] = job_id
        return places

    def _prefix(self, rank: str, local_rank: int) -> bytes:
        names = {"role_name": self._spec.role, "rank": rank, "local_rank": local_rank}
        return os.fsencode(self._template.safe_substitute(names))


def _file_name(text: str) -> str:
    name = os.fsencode(text.replace("/", "_"))[:200].decode(errors="ignore")
    return name if name.strip(".") else f"_{name}"
