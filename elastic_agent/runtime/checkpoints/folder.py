"""The folder that has a job's checkpoints: listing, publishing and removing them."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

ABOUT = "about.json"
OUR_STEP = re.compile(r"step-([0-9]{9,})")
OTHERS_STEP = re.compile(r"step-[0-9]{1,8}")  # as torchtitan and other programs name theirs


class Saved(NamedTuple):
    step: int
    path: Path
    run: str = ""  # empty under another launcher, and up to format 3


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._writer = self.path / ".writer"  # names the only round that may publish
        self._shared = self.path / ".shared"  # All nodes of some round have seen this folder.

    def checkpoints(self) -> list[Saved]:
        """The latest first. A name gives the step only if the checkpoint does not."""
        found = []
        for match in filter(None, map(OUR_STEP.fullmatch, self._names())):
            saved = Saved(int(match[1]), self.path / match[0])
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                about = json.loads((saved.path / ABOUT).read_bytes())
                saved = Saved(int(about["step"]), saved.path, str(about["run"]))
            found.append(saved)
        return sorted(found, reverse=True)

    def others(self) -> list[str]:
        """Return the names of the checkpoints that another program has saved here."""
        return sorted(filter(OTHERS_STEP.fullmatch, self._names()))

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def of(self, step: int) -> Path:
        return self.path / f"step-{step:09d}"

    def partial(self, name: str) -> Path:
        return self.path / f".partial-{name}"

    def writer(self) -> str:
        with contextlib.suppress(OSError):
            return self._writer.read_text()
        return ""

    def take_over(self, session: str) -> None:
        """Keep earlier rounds from publishing. Call this on rank 0, before steps are listed."""
        self.path.mkdir(parents=True, exist_ok=True)
        draft = self.partial(f"writer-{session}")
        draft.write_text(session)
        draft.replace(self._writer)

    def is_shared(self) -> bool:
        return os.path.exists(self._shared)

    def mark_as_shared(self) -> None:
        with contextlib.suppress(OSError):
            self._shared.touch()

    def check_writer(self, writers: Collection[str]) -> None:
        if self.writer() not in ("", *writers):
            raise OSError(f"another round or job has taken over {self.path}")

    def publish(self, partial: Path, step: int, keep: int) -> None:
        # An older folder for this step must be damaged, or it would have been restored.
        self.remove(self.of(step))
        _sync(partial)
        partial.rename(self.of(step))
        _sync(self.path)
        for old in [other for other in self.checkpoints() if other.step <= step][keep:]:
            self.remove(old.path)

    def remove_partials(self, *, sparing: Path) -> None:
        for stale in set(self.path.glob(".partial-*")) - {sparing}:
            self.remove(stale)

    def remove(self, path: Path) -> None:
        """Rename before deleting, so that a half-deleted folder is never taken for a checkpoint."""
        renamed = self.partial(os.urandom(8).hex())
        with contextlib.suppress(OSError):
            path.rename(renamed)
            shutil.rmtree(renamed) if renamed.is_dir() else renamed.unlink()


@contextlib.contextmanager
def synced(path: Path) -> Iterator[IO[bytes]]:
    """Open a file to write, which is on the disk once it is closed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)
