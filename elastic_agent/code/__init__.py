"""Keeps the user's code as it was launched, so that a restart does not deploy an edit.

`versions` follows the job's record, and does all its I/O through `CodeAccess`, defined here.
`local` implements that interface with `working_copy` (the disk), `exchange` (the workers) and
`transfer` (other agents). The decisions are in `rendezvous.core.code`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rendezvous.records.base import Endpoint


@dataclass(frozen=True)
class FileSet:
    """A set of files by name. Names inside the script's folder are relative to that folder."""

    digest: str = ""  # of the files that were found when the version was first read
    contents: Mapping[str, bytes] = field(default_factory=dict)
    # Digests of the files that cannot be served from a copy, such as a shell script.
    watched: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.contents, *self.watched}


@dataclass(frozen=True)
class Files:
    """One version of one task's code."""

    source: FileSet  # the script, and the user's modules
    configuration: FileSet  # the files that the command line names
    read_at: float = 0.0  # on the wall clock


@dataclass(frozen=True)
class WorkerNotes:
    """The files that the workers have used or written since the last call of `news`."""

    used: FileSet = FileSet()
    written: Collection[str] = ()


class CodeAccess(Protocol):
    port: int  # where other agents fetch the versions from `offer`

    async def read(self, *, also: Collection[str] = (), is_launch: bool = False) -> Files:
        """Read the working copy, with the modules that are named in `also`."""

    async def unhideable_changes(self, files: Files) -> list[str]:
        """List the files whose changes cannot be hidden from the workers."""

    async def changed_since(self, files: Files, moment: float) -> list[str]:
        """List the files that may have been edited since `moment`. The list is never empty."""

    async def show(self, files: Files, *, is_first_round: bool) -> dict[str, str]:
        """Return the variables that make a round's workers use `files`."""

    def news(self, written_elsewhere: Collection[str]) -> WorkerNotes: ...

    def offer(self, versions: Mapping[int, Files], current: Files | None, run: str) -> None:
        """Serve `versions` to the agents of `run`. The next workers will get `current`."""

    async def fetch(self, server: Endpoint, run: str) -> Mapping[int, Files]:
        """Return the versions that another agent offers, or none if it does not answer."""

    async def keep_for_requeue(self, files: Files) -> None: ...
