"""The folder of a job's checkpoints: listing, publishing and removing them."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.checkpoints.access import ABSENT, exists, names_in, retrying
from elastic_agent.runtime.errors import DamageError, SaveError

OUR_STEP = re.compile(r"step-([0-9]{9,})")
OTHERS_STEP = re.compile(r"step-[0-9]{1,8}")  # as torchtitan and other programs name theirs


class Saved(NamedTuple):
    step: int
    path: Path
    run: str = ""  # empty under another launcher, and up to format 3


class Folder:
    """A checkpoint folder. The methods raise `OSError` if it exists and cannot be read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._writer = self.path / ".writer"  # names the only round that may publish
        self._shared = self.path / ".shared"  # exists once all nodes of a round have seen it

    def checkpoints(self) -> list[Saved]:
        """Return our checkpoints, the latest first, including damaged ones."""
        return sorted(map(_describe, filter(files.is_ours, self._steps())), reverse=True)

    def has_checkpoints(self) -> bool:
        return any(map(files.is_ours, self._steps()))

    def others(self) -> list[str]:
        """Return the names of the checkpoints that another program has saved here."""
        others = [path.name for path in self._steps() if not files.is_ours(path)]
        return sorted([*filter(OTHERS_STEP.fullmatch, names_in(self.path)), *others])

    def _steps(self) -> list[Path]:
        return [self.path / name for name in names_in(self.path) if OUR_STEP.fullmatch(name)]

    def partial(self, name: str) -> Path:
        return self.path / f".partial-{name}"

    def writer(self) -> str:
        with contextlib.suppress(*ABSENT):
            return self._writer.read_text(errors="replace")
        return ""

    def take_over(self, writer: str) -> None:
        """Keep earlier rounds from publishing. Call this on rank 0, before steps are listed."""
        self.path.mkdir(parents=True, exist_ok=True)
        pending = self.partial(f"writer-{writer}")
        pending.write_text(writer)
        pending.replace(self._writer)

    def is_shared(self) -> bool:
        return exists(self._shared)

    def mark_as_shared(self) -> None:
        with contextlib.suppress(OSError):
            self._shared.touch()

    def check_writer(self, writers: Collection[str]) -> None:
        """Raise unless the folder's writer is one of `writers`, or an earlier round of the run."""
        current = retrying(self.writer)
        if current not in ("", *writers) and not any(is_earlier(current, w) for w in writers):
            raise SaveError(f"another round or job has taken over {self.path}")

    def publish(
        self,
        partial: Path,
        step: int,
        keep: int,
        keep_every: int | None = None,
        *,
        writers: Collection[str],
    ) -> str | None:
        """Rename a complete checkpoint into place, and then remove those beyond `keep`.

        Return a warning if the removal fails.
        """
        self.check_writer(writers)
        retrying(lambda: self._mark_if_permanent(partial, step, keep_every))
        retrying(lambda: _sync(partial))
        path = retrying(lambda: self._put_in_place(partial, step))
        retrying(lambda: _sync(self.path))
        try:
            # A round that has taken over since the first check may be reading an older checkpoint.
            self.check_writer(writers)
            self._remove_old(path, step, keep)
        except (OSError, SaveError) as error:
            return f"old checkpoints stay in {self.path} until the next save: {error}"
        return None

    def _mark_if_permanent(self, partial: Path, step: int, every: int | None) -> None:
        """A save may come a few steps late, so keep the first at or after each multiple."""
        kept = [one.step for one in self.checkpoints() if exists(one.path / files.PERMANENT)]
        multiple = step - step % every if every else 0
        if step in kept or (multiple and not any(multiple <= other < step for other in kept)):
            (partial / files.PERMANENT).touch()

    def _put_in_place(self, partial: Path, step: int) -> Path:
        """Replace any older checkpoint of this step, and put it back if the rename fails.

        A folder with any of the script's own files is left alone, and the new name gains a zero.
        """
        path = self.path / f"step-{step:09d}"
        while exists(path) and not (files.is_ours(path) and _has_only_our_files(path)):
            path = path.with_name(path.name.replace("-", "-0"))
        if not exists(path):
            return partial.rename(path)
        replaced = path.rename(self.partial(os.urandom(8).hex()))
        try:
            partial.rename(path)
        except OSError:
            retrying(lambda: replaced.rename(path))
            raise
        self.remove(replaced)
        return path

    def _remove_old(self, newest: Path, step: int, keep: int) -> None:
        """Keep `keep` whole checkpoints. A damaged one goes once that many later ones are whole."""
        older = [one for one in self.checkpoints() if one.step <= step and one.path != newest]
        kept = 1
        for one in older:
            if one.step == step or (kept >= keep and not exists(one.path / files.PERMANENT)):
                self.discard(one.path)
            elif kept < keep <= len(older) and files.looks_whole(one.path):
                kept += 1

    def discard(self, checkpoint: Path) -> None:
        """Remove a checkpoint, but no file that the script has put into its folder."""
        if _has_only_our_files(checkpoint):
            self.remove(checkpoint)
            return
        for name in filter(files.OUR_FILE.fullmatch, names_in(checkpoint)):
            self.remove(checkpoint / name)

    def remove_partials(self, *, sparing: Path) -> None:
        for stale in set(self.path.glob(".partial-*")) - {sparing}:
            self.remove(stale)

    def remove(self, path: Path) -> None:
        """Rename before deleting, so that a half-deleted folder is never taken for a checkpoint."""
        renamed = self.partial(os.urandom(8).hex())
        with contextlib.suppress(OSError):
            path.rename(renamed)
            shutil.rmtree(renamed) if renamed.is_dir() else renamed.unlink()


def _describe(path: Path) -> Saved:
    """Read a checkpoint's step and run. The folder's name is the fallback for the step."""
    named = int(path.name.removeprefix("step-"))
    about = files.read_about(path)
    if about is None or about[0] != named:  # The folder is renamed, damaged, or of an old format.
        with contextlib.suppress(DamageError, KeyError, TypeError, ValueError):
            copy = files.read_index(path, 0)["about"]
            about = int(copy["step"]), str(copy["run"])
    step, run = about or (named, "")
    return Saved(step, path, run)


def _has_only_our_files(folder: Path) -> bool:
    """Hidden files are ignored, as they are taken to belong to the file system."""
    return all(name[0] == "." or files.OUR_FILE.fullmatch(name) for name in names_in(folder))


@contextlib.contextmanager
def synced(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for writing, and sync it to the disk before it is closed."""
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


def writer_name(session: str, run: str, restarts: int) -> str:
    """Name a round so that the rounds of one run can be ordered. Other launchers have no run.

    The order does not depend on the folder's contents, so a round that could not reach the folder
    when it began can still tell an earlier writer from a later one.
    """
    return f"{session} {run} {restarts}" if run else session


def is_earlier(writer: str, than: str) -> bool:
    """Whether both writers are rounds of one run, and `writer` is the earlier round."""
    match writer.split(" "), than.split(" "):
        case [_, run, restarts], [_, other_run, other_restarts] if run == other_run:
            return restarts.isdecimal() and int(restarts) < int(other_restarts)
    return False
