"""The files in one step's folder, and the checks on them that work without torch."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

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
# If rank 0's index has this field, torch's metadata is written after the step has its name, and
# ends in its own checksum, which a pickle's loader ignores. Otherwise the index has the checksum.
METADATA_FOLLOWS = "metadata_follows"
_CHECKSUM_BYTES = 16
_READ_AT_ONCE = 1 << 20


def index_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}" / "index.json"


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def append_checksum(file: IO[bytes]) -> None:
    file.write(_digest_of_start(file, file.tell()))


def lacks_metadata(folder: Path) -> bool:
    """Whether torch's metadata has yet to be written for a step that is not known to be damaged."""
    if exists(folder / METADATA) or exists(folder / DAMAGED):
        return False
    return METADATA_FOLLOWS in read_index(folder, 0)


def sizes_of_part(folder: Path, rank: int) -> list[int]:
    return [path.stat().st_size for path in (index_file(folder, rank), folder / data_file(rank))]


def encode_index(index: Mapping[str, Any]) -> bytes:
    text = json.dumps(index).encode()
    return text[:-1] + _CHECKSUM + _checksum_suffix(text)


def read_index(folder: Path, rank: int) -> dict[str, Any]:
    with detecting_damage(folder):
        text = index_file(folder, rank).read_bytes()
        if _CHECKSUM in text and not _has_right_checksum(text):
            raise DamageError(f"rank {rank}'s index has changed since it was saved")
        index = dict(json.loads(text))
        index.pop("checksum", None)
        return index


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
        if not _is_metadata_intact(folder, index):
            raise DamageError(f"{METADATA} has changed since it was saved")
        if "about" in index and index["about"] != json.loads((folder / ABOUT).read_bytes()):
            raise DamageError(f"{ABOUT} has changed since it was saved")


def check_part(folder: Path, rank: int) -> None:
    """Raise `DamageError` if a rank's index has changed, or its file is cut short."""
    with detecting_damage(folder):
        end = max(map(sum, read_index(folder, rank).get("stored", {}).values()), default=0)
        if end and (folder / data_file(rank)).stat().st_size < end:
            raise DamageError(f"{data_file(rank)} is cut short")


def looks_whole(folder: Path) -> bool:
    """Check that no file is missing or cut short. Return False if the checkpoint is unreadable."""
    try:
        first = read_index(folder, 0)
        check_metadata(folder, first)
        for rank in range(first["size"]):
            # Parsing every index of a large job would take many seconds.
            if not rank or "sizes" not in first:
                check_part(folder, rank)
                continue
            if sizes_of_part(folder, rank) != first["sizes"][rank - 1]:
                return False
            if not _has_right_checksum(index_file(folder, rank).read_bytes()):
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


def _is_metadata_intact(folder: Path, index: Mapping[str, Any]) -> bool:
    if "metadata" not in index and not (METADATA_FOLLOWS in index and exists(folder / METADATA)):
        return True
    with open(folder / METADATA, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if "metadata" in index:
            return bool(_digest_of_start(file, size).hex() == index["metadata"])
        return _digest_of_start(file, size - _CHECKSUM_BYTES) == file.read()


def _digest_of_start(file: IO[bytes], length: int) -> bytes:
    file.seek(0)
    digest = xxhash.xxh3_128()
    for offset in range(0, length, _READ_AT_ONCE):
        digest.update(file.read(min(_READ_AT_ONCE, length - offset)))
    return digest.digest()


def _has_right_checksum(index: bytes) -> bool:
    fields, _, suffix = index.rpartition(_CHECKSUM)
    return suffix == _checksum_suffix(fields + b"}")


def _checksum_suffix(text: bytes) -> bytes:
    return b'"%s"}' % xxhash.xxh3_128_hexdigest(text).encode()
