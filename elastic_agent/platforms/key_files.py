"""The files that hold job keys which agents have created. Only their owner can read them."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rendezvous.errors import UsageError
from rendezvous.job_key import JobKey, new_key_text
from rendezvous.options import read_secret

log = logging.getLogger(__name__)


def in_home() -> Path:
    return Path(os.path.expanduser("~/.torchrun-resilient/key"))


def in_folder(folder: str) -> Path:
    """The path includes the user's id, as other users may keep keys in the same folder."""
    return Path(os.path.abspath(folder), f".torchrun-resilient-{os.geteuid()}", "key")


def on_this_machine() -> list[Path]:
    return [in_home(), in_folder(tempfile.gettempdir())]


def existing(paths: Iterable[Path]) -> Iterator[JobKey]:
    """Yield the keys that are there. Raises `UsageError` for one that other users can read."""
    for path in paths:
        try:
            folder, file = path.parent.stat(), path.stat()
        except OSError:
            continue
        if not folder.st_uid == file.st_uid == os.geteuid():
            log.warning("%s belongs to another user, and is not used as a key.", path)
            continue
        if file.st_mode & 0o070 and not file.st_mode & 0o007:
            # A kubelet gives the pod's fsGroup access to every file of a volume that it mounts.
            log.warning(
                "the key in %s was open to the file's group. Setting its mode to 600.", path
            )
            with contextlib.suppress(OSError):
                path.chmod(0o600)
                file = path.stat()
        if file.st_mode & 0o077:
            raise UsageError(
                f"other users have access to the key in {path}. Run `chmod 600` on that file, or "
                "delete it to have a new key made."
            )
        yield JobKey(read_secret(str(path), str(path)).strip(), origin=str(path), file=str(path))


def read_or_make(path: Path, text: str | None = None) -> JobKey | None:
    """Return the key in that file, after writing `text` or a new key there if it has none.

    Return None if the file cannot be made, or could not be kept from other users.
    """
    is_new = False
    if not os.path.lexists(path):
        try:
            is_new = _create(path, text or new_key_text())
        except OSError as error:
            log.debug("cannot make a key in %s: %s.", path, error)
    key = next(existing([path]), None)
    return replace(key, is_new=is_new) if key else None


def _create(path: Path, text: str) -> bool:
    """Create the file atomically. Return False if another agent created it first."""
    folder = path.parent
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError("the folder belongs to another user")
    with tempfile.NamedTemporaryFile("w", dir=folder) as pending:
        if os.fstat(pending.fileno()).st_mode & 0o077:
            raise PermissionError("this file system has no private files")
        # A job is often submitted from a Git repository.
        (folder / ".gitignore").write_text("*\n")
        print(text, file=pending, flush=True)
        os.fsync(pending.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(pending.name, path)
            return True
    return False
