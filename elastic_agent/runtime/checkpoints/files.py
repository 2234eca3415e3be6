"""The files in one step's folder, and the checks on them that work without torch."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from elastic_agent.runtime.checkpoints.access import ABSENT, exists, is_damage, names_in
from elastic_agent.runtime.errors import DamageError, last_line

ABOUT = "about.json"
METADATA = ".metadata"
DAMAGED = ".damaged"  # A restore leaves this mark on a checkpoint that it has found damaged.
PERMANENT = ".keep"  # A checkpoint with this mark is never deleted for its age.
OUR_FILE = re.compile(r"rank-[0-9]+|__[0-9]+_[01]\.distcp|about\.json|\.metadata|\.damaged")

# An index's last field is a checksum of its text without that field. Versions up to 0.5.0 wrote
# none. A later format must keep this rule or drop the field, or this release reports damage.
_CHECKSUM = b', "checksum": '


def index_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}" / "index.json"


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def digest_of_metadata(folder: Path) -> str:
    return xxhash.xxh3_128_hexdigest((folder / METADATA).read_bytes())


def encode_index(index: Mapping[str, Any]) -> bytes:
    text = json.dumps(index).encode()
    return text[:-1] + _CHECKSUM + _checksum_suffix(text)


def read_index(folder: Path, rank: int) -> dict[str, Any]:
    with detecting_damage(folder):
        text = index_file(folder, rank).read_bytes()
        fields, has_checksum, suffix = text.rpartition(_CHECKSUM)
        if has_checksum and suffix != _checksum_suffix(text := fields + b"}"):
            raise DamageError(f"rank {rank}'s index has changed since it was saved")
        return dict(json.loads(text))


def read_about(folder: Path) -> tuple[int, str] | None:
    """Return the step and the run from `about.json`, or None if that is missing or damaged."""
    try:
        about = json.loads((folder / ABOUT).read_bytes())
        return int(about["step"]), str(about["run"])
    except Exception as error:
        if not is_damage(error):
            raise
    return None


def is_ours(folder: Path) -> bool:
    """Whether a folder is one of our checkpoints, even a damaged one, rather than the script's."""
    names = set(names_in(folder))
    if ABOUT in names and read_about(folder):
        return True
    if "rank-0" not in names:
        return False
    return bool(
        names & {METADATA, data_file(0)}
        or {"index.json", data_file(0)} & set(names_in(folder / "rank-0"))
    )


def check_metadata(folder: Path, index: Mapping[str, Any]) -> None:
    """Raise `DamageError` if torch's metadata or the step is in doubt, so it is saved again."""
    with detecting_damage(folder):
        if "metadata" in index and index["metadata"] != digest_of_metadata(folder):
            raise DamageError(f"{METADATA} has changed since it was saved")
        if "about" in index and index["about"] != json.loads((folder / ABOUT).read_bytes()):
            raise DamageError(f"{ABOUT} has changed since it was saved")


def looks_whole(folder: Path) -> bool:
    """Check everything but the tensors' bytes. Return False if the checkpoint is unreadable."""
    try:
        first = read_index(folder, 0)
        check_metadata(folder, first)
        for rank in range(first["size"]):
            index = read_index(folder, rank) if rank else first
            end = max(map(sum, index.get("stored", {}).values()), default=0)
            if end and (folder / data_file(rank)).stat().st_size < end:
                return False
        return not exists(folder / DAMAGED)
    except Exception:
        return False


def mark_as_damaged(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / DAMAGED).touch()


@contextlib.contextmanager
def detecting_damage(folder: Path) -> Iterator[None]:
    """Turn the errors that missing files or wrong bytes cause into `DamageError`."""
    try:
        yield
    except DamageError:
        raise
    except Exception as error:
        # A missing folder is not damage: the mount is gone, or this node does not see it yet.
        if not is_damage(error) or (isinstance(error, ABSENT) and not exists(folder)):
            raise
        text = f"an index lacks {error}" if isinstance(error, KeyError) else last_line(error)
        raise DamageError(text) from error


def _checksum_suffix(text: bytes) -> bytes:
    return b'"%s"}' % xxhash.xxh3_128_hexdigest(text).encode()
