"""Saves one rank's part of a checkpoint. Rank 0 publishes it once all parts are written.

Until the checkpoint has its name, no rank does work that grows with the ranks times the tensors.
torch's metadata does, so rank 0 adds it afterwards.
"""

import contextlib
import io
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import xxhash

from elastic_agent.runtime.checkpoints import files, parts
from elastic_agent.runtime.checkpoints.access import exists, retrying
from elastic_agent.runtime.checkpoints.folder import Folder, synced
from elastic_agent.runtime.checkpoints.metadata import write_metadata
from elastic_agent.runtime.checkpoints.structure import STRUCTURE, KeyPath, paths_of, read_structure
from elastic_agent.runtime.checkpoints.summary import RankState, Report, Summary, summarize
from elastic_agent.runtime.checkpoints.tensors import as_tensor
from elastic_agent.runtime.errors import LATE_RANKS, Cancelled, SaveError, last_line
from elastic_agent.runtime.snapshots.buffers import Snapshot
from elastic_agent.runtime.store_collectives import StoreCollectives

_LONGEST_SAVE = timedelta(days=1)
_WRITE_AT_ONCE = 4 << 20
_SYNC_EVERY = 256 << 20


@contextlib.contextmanager
def _unless_the_store_is_gone() -> Iterator[None]:
    """The store ends with its round, and a save that a restart cuts short is not a failure."""
    try:
        yield
    except dist.DistError:
        raise Cancelled from None


@dataclass(eq=False)
class Saver:
    folder: Folder
    keep: int
    keep_every: int | None
    writers: list[str]  # A step is published only while the folder's writer is one of these.
    run: str
    collectives: StoreCollectives
    on_write: Callable[[], None]
    warn: Callable[[str], None]
    _must_hurry: threading.Event = field(default_factory=threading.Event, init=False)

    @_unless_the_store_is_gone()
    def agree_on_last(
        self, versions: list[str], began: int, timeout: float | None
    ) -> tuple["Saver", str | None]:
        """Return a saver for the last save, and the newest of `versions` that every rank has.

        `began` is the step of the last save that this rank has begun, which may still be running.
        """
        collectives = self.collectives.clone()
        if timeout is not None:
            collectives.timeout, collectives.cancels_at_timeout = timedelta(seconds=timeout), True
        try:
            common = collectives.intersection("last", [*versions, f"began {began}"])
        except Cancelled:
            if collectives.rank:
                raise
            raise SaveError(LATE_RANKS) from None
        self._must_hurry.set()
        if f"began {began}" not in common:
            self.collectives.cancel()  # A worker ended before it had ordered its part of that save.
        collectives.timeout = _LONGEST_SAVE
        return replace(self, collectives=collectives), max(common & {*versions}, default=None)

    @_unless_the_store_is_gone()
    def is_newer(self, step: int, than: int) -> bool:
        """Whether `step` is later than every rank's `than`, the step that it knows to be saved."""
        return step > self.collectives.maximum("saved", [than])[0]

    @_unless_the_store_is_gone()
    def save(self, topic: str, step: int, snapshot: Snapshot | Exception) -> None:
        """Call this on every rank, with the snapshot or with the error that says why there is none.

        Raises `SaveError` on rank 0 if any rank has failed.
        """
        self.collectives.timeout = _LONGEST_SAVE
        collectives, rank = self.collectives, self.collectives.rank
        partial = self.folder.partial(f"{collectives.name}-{topic}")
        digests: dict[str, str] = {}
        paths: dict[str, KeyPath] = {}
        own = None
        if isinstance(snapshot, Snapshot):
            try:
                digests = snapshot.digests(snapshot.entries)
                paths, own = _examine(snapshot, digests)
            except Exception as error:
                snapshot = error
        if rank == 0:
            collectives.put_long(
                f"{topic}/digests", [[*digests.values()], own.values if own else {}]
            )
        digests_of_rank_0, values_of_rank_0 = collectives.get_long(f"{topic}/digests")
        elsewhere = set(digests_of_rank_0 if rank else ())
        report = own.report(values_of_rank_0) if own else None
        collectives.put(f"{topic}/report/{rank}", report or [])
        # Ranks with the same shards, as under HSDP, are twins. The first to arrive writes them.
        shards = {} if isinstance(snapshot, Exception) else _shards(snapshot, digests, elsewhere)
        claim = f"{topic}/twin/{xxhash.xxh3_128_hexdigest(json.dumps(shards).encode())}"
        twin = collectives.put_if_new(claim, rank) if shards and rank else rank
        if twin != rank:
            elsewhere |= set(shards.values())

        try:
            if isinstance(snapshot, Exception):
                raise snapshot
            if rank == 0:
                self.folder.check_writer(self.writers)
                self.folder.remove_partials(sparing=partial)
            retrying(lambda: self._write(partial, snapshot, digests, paths, elsewhere, twin))
        except Exception as error:
            collectives.put_if_new(f"{topic}/error", f"on rank {rank}, {last_line(error)}")
        collectives.barrier(topic)
        collectives.delete(claim)
        problem = None
        if rank == 0:
            problem = collectives.put_if_new(f"{topic}/error", "")
            collectives.delete_long(f"{topic}/digests")
            collectives.delete(f"{topic}/error")
            summary = summarize(own.groups if own else [], self._collect_reports(topic))
            problem = problem or self._publish(partial, step, summary)
            self.folder.remove(partial)
        # No rank's `close` may return before the checkpoint is published.
        with contextlib.suppress(Cancelled, dist.DistError):
            collectives.barrier(f"{topic}/published")
        if problem:
            raise SaveError(f"step {step} is not saved in {self.folder.path}: {problem}")

    def add_metadata(self) -> None:
        """On rank 0, write torch's metadata for each checkpoint that lacks it, the newest first.

        This gives way to the last save, and leaves what is missing to that save's saver. A failure
        is only a warning, as we restore and export a checkpoint without the metadata.
        """
        if self.collectives.rank:
            return
        with contextlib.suppress(Cancelled, OSError):
            for saved in retrying(self.folder.checkpoints):
                self._add_metadata_to(saved.path)

    def add_last_metadata(self) -> None:
        """Call this on every rank, so that any of them can use torch's loader after `close`."""
        self.add_metadata()
        with contextlib.suppress(Cancelled, dist.DistError):
            self.collectives.barrier("metadata")

    def _add_metadata_to(self, path: Path) -> None:
        def give_way() -> None:
            if self._must_hurry.is_set():
                raise Cancelled

        try:
            retrying(lambda: write_metadata(path, give_way))
        except Cancelled:
            raise
        except Exception as error:
            self.warn(f"cannot write torch's {files.METADATA} in {path}: {last_line(error)}")

    def _collect_reports(self, topic: str) -> list[Report | None]:
        reports = []
        for rank in range(self.collectives.size):
            fields = self.collectives.get(key := f"{topic}/report/{rank}")
            self.collectives.delete(key)
            reports.append(Report._make(fields) if fields else None)
        return reports

    def _write(
        self,
        partial: Path,
        snapshot: Snapshot,
        digests: Mapping[str, str],
        paths: Mapping[str, KeyPath],
        elsewhere: set[str],
        twin: int,
    ) -> None:
        stored: dict[str, tuple[int, int]] = {}
        with synced(partial / files.data_file(self.collectives.rank)) as file:
            piecewise: Any = _Piecewise(file, self.on_write)
            for name, digest in digests.items():
                if digest not in elsewhere and digest not in stored:
                    offset = file.tell()
                    torch.save(as_tensor(snapshot.entries[name], snapshot.data[name]), piecewise)
                    stored[digest] = offset, file.tell() - offset
        snapshot.check()
        index = {
            "format": parts.FORMAT,
            "size": self.collectives.size,
            "digests": digests,
            "entries": snapshot.entries,
            "paths": paths,
            "stored": stored,
            "twin": twin,
        }
        with synced(files.index_file(partial, self.collectives.rank)) as file:
            file.write(files.encode_index(index))

    def _publish(self, partial: Path, step: int, summary: Summary | None) -> str | None:
        """Publish the step. Return the error's text if that fails."""
        try:
            retrying(lambda: self._finish(partial, step, summary))
            warning = self.folder.publish(
                partial, step, self.keep, self.keep_every, writers=self.writers
            )
        except Exception as error:
            return last_line(error)
        if warning:
            self.warn(warning)
        return None

    def _finish(self, partial: Path, step: int, summary: Summary | None) -> None:
        """Write the files that describe all ranks' parts."""
        for rank in range(self.collectives.size):
            if not exists(files.index_file(partial, rank)):
                raise SaveError(
                    f"rank {rank}'s part is missing. Can every node write to that folder?"
                )
        files.check_part(partial, 0)  # For the other ranks, `sizes_of_part` needs the data file.
        about = {"step": step, "run": self.run}
        with synced(partial / files.ABOUT) as file:
            file.write(json.dumps(about).encode())
        index = files.read_index(partial, 0) | {
            "about": about,
            files.METADATA_FOLLOWS: True,
            "summary": summary._asdict() if summary else None,
            "sizes": [files.sizes_of_part(partial, r) for r in range(1, self.collectives.size)],
        }
        # A retry reads this index, so a failed write must leave it whole.
        with synced(pending := partial / "index.draft") as file:
            file.write(files.encode_index(index))
        pending.replace(files.index_file(partial, 0))


class _Piecewise(io.RawIOBase):
    """Writes and syncs a file in pieces, and reports each, so that a slow disk shows progress."""

    def __init__(self, file: IO[bytes], on_write: Callable[[], None]) -> None:
        self._file, self._on_write = file, on_write
        self._unsynced = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for offset in range(0, len(view), _WRITE_AT_ONCE):
            self._unsynced += self._file.write(view[offset : offset + _WRITE_AT_ONCE])
            if self._unsynced >= _SYNC_EVERY:
                os.fdatasync(self._file.fileno())
                self._unsynced = 0
            self._on_write()
        return len(view)


def _examine(
    snapshot: Snapshot, digests: Mapping[str, str]
) -> tuple[dict[str, KeyPath], RankState | None]:
    """Return the tensors' paths, and this rank's contribution to the summary."""
    state = read_structure(snapshot.data[STRUCTURE])
    try:
        own = RankState(state, snapshot.entries, digests)
    except Exception:  # The summary is optional, and a value may be too large or deep to hash.
        own = None
    return paths_of(state), own


def _shards(snapshot: Snapshot, digests: Mapping[str, str], without: set[str]) -> dict[str, str]:
    return {
        name: digest
        for name, digest in digests.items()
        if snapshot.entries[name].whole and digest not in without
    }
