"""Each round's log and error files. Workers run without them if the disk is full or stalls."""

import json
import logging
import os
import stat
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs

from elastic_agent.process.sinks import Sink, open_file
from elastic_agent.process.streams import TAIL_BYTES
from elastic_agent.runtime.threads import done, in_thread
from rendezvous.util.text import duration, shortened

log = logging.getLogger(__name__)

OPEN_WAIT = 10.0

_RUN_ID = "TORCHELASTIC_RUN_ID"
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_LARGEST_ERROR_FILE = 4 << 20

Envs = dict[int, dict[str, str]]  # by local rank


@dataclass(frozen=True)
class RoundFiles:
    places: LogsDest
    envs: Envs  # with what the `LogsSpecs` has added
    sinks: dict[str, Sink] = field(default_factory=dict)  # by path

    def close(self) -> None:
        for sink in self.sinks.values():
            sink.close()


class LogFiles:
    def __init__(self, specs: LogsSpecs, filtered: list[str]) -> None:
        """`filtered` names the streams whose matching lines also go into a separate file."""
        self._specs, self._filtered = specs, filtered
        self._places = LogsDest()  # from the last round in which the `LogsSpecs` answered
        self._opening: Future[RoundFiles] = done()

    def open(self, envs: Envs) -> RoundFiles:
        """Blocks for up to `OPEN_WAIT`. On failure, the console is routed as in the last round."""
        if self._opening.done():
            self._opening = in_thread(partial(self._open, envs))
            wait([self._opening], OPEN_WAIT)
            if not self._opening.done():
                self._opening.add_done_callback(_close_unused)
                why = f"their file system has not answered in {duration(OPEN_WAIT)}"
            elif isinstance(error := self._opening.exception(), OSError):
                why = str(error)
            else:
                return self._opening.result()
        else:
            why = "their file system still does not answer"
        log.warning("cannot make this round's log files: %s. Workers run without them.", why)
        # Without a value of their own, workers would write to the agent's error file.
        envs = {local_rank: env | {_ERROR_FILE: ""} for local_rank, env in envs.items()}
        return RoundFiles(replace(self._places, error_files={}), envs)

    def _open(self, envs: Envs) -> RoundFiles:
        # A LogsSpecs uses the job's id as a directory name, but an id may be any text.
        job_id = envs[0][_RUN_ID]
        name = _file_name(job_id)
        envs = {local_rank: env | {_RUN_ID: name} for local_rank, env in envs.items()}
        self._places = places = self._specs.reify(envs)
        for env in envs.values():
            if env.get(_RUN_ID) == name:
                env[_RUN_ID] = job_id

        paths = {*places.stdouts.values(), *places.stderrs.values()}
        paths |= {
            getattr(places, f"filtered_{stream}", "")
            for stream in self._filtered
            if any(path != os.devnull for path in getattr(places, f"tee_{stream}s").values())
        }
        files = RoundFiles(places, envs)
        with ExitStack() as unless_all_open:
            unless_all_open.callback(files.close)
            for path in paths - {"", os.devnull}:
                files.sinks[path] = open_file(path)
            unless_all_open.pop_all()
        return files


class ErrorFile:
    """The file to which `@record` writes a worker's traceback. Its content is not trusted.

    Create this object before the worker starts. Both the constructor and `read` block.
    """

    def __init__(self, path: str | None) -> None:
        self.path = None if path in ("", os.devnull) else path
        # A custom LogsSpecs may name the same file in every round.
        self._stale = self._written_at()

    def read(self) -> str:
        """Return the traceback, shortened in the middle, or "" if this worker has left none."""
        if self.path is None or self._written_at() in (None, self._stale):
            return ""
        try:
            with open(self.path, "rb") as file:
                record = json.loads(file.read(_LARGEST_ERROR_FILE))
        except (OSError, ValueError, RecursionError):
            return ""
        match record:
            case (
                {"message": {"extraInfo": {"py_callstack": str(text)}}}
                | {"message": {"message": str(text)}}
                | {"message": str(text)}
            ):
                return shortened(text.encode(errors="replace").decode(), TAIL_BYTES)
        return ""

    def _written_at(self) -> int | None:
        with suppress(OSError):
            if self.path and stat.S_ISREG((status := os.stat(self.path)).st_mode):
                return status.st_mtime_ns
        return None


def _close_unused(opening: Future[RoundFiles]) -> None:
    with suppress(Exception):
        opening.result().close()


def _file_name(text: str) -> str:
    name = os.fsencode(text.replace("/", "_"))[:200].decode(errors="ignore")
    return name if name.strip(".") else f"_{name}"
