"""Keeps the user's code as it was launched, so that a restart does not deploy an edit.

`versions` follows the job's record, and knows the rest only through the interface in this file.
`local` implements that with the `working_copy` on the disk, the `exchange` with the workers, and
the `transfer` between agents. `rendezvous.core.code` has the decisions.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rendezvous.records.base import Endpoint


@dataclass(frozen=True)
class Part:
    """Files by their names, which are relative to the script's folder if they are inside it."""

    digest: str = ""  # of those that were found when the version was read
    contents: Mapping[str, bytes] = field(default_factory=dict)
    # The digests of files that no hook can stand in for, such as a shell script.
    watched: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.contents, *self.watched}


@dataclass(frozen=True)
class Files:
    """One version of one task's code."""

    source: Part  # the script, and the user's modules
    configuration: Part  # the files that the command line names
    read_at: float = 0.0  # on the wall clock


@dataclass(frozen=True)
class News:
    """What the workers have said since they were last asked."""

    used: Part = Part()
    written: Collection[str] = ()


class CodeAccess(Protocol):
    port: int  # where other agents fetch what is offered

    async def read(self, *, also: Collection[str] = (), is_launch: bool = False) -> Files:
        """Read the working copy, with the modules that are named in `also`."""

    async def beyond_keeping(self, files: Files) -> list[str]:
        """Name the files that have changed in a way that the workers would see."""

    async def changed_since(self, files: Files, moment: float) -> list[str]:
        """Name those of the files that may have been edited since then, and at least one."""

    async def show(self, files: Files, *, is_first_round: bool) -> dict[str, str]:
        """Return the variables with which a round's workers get these files."""

    def news(self, written_elsewhere: Collection[str]) -> News: ...

    def offer(self, versions: Mapping[int, Files], current: Files | None, run: str) -> None:
        """Serve these to the agents of `run`. The next workers will get `current`."""

    async def fetch(self, server: Endpoint, run: str) -> Mapping[int, Files]:
        """Return the versions that another agent offers, or none if it does not answer."""

    async def keep_for_requeue(self, files: Files) -> None: ...
