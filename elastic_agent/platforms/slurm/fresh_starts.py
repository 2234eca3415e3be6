"""Counts how often in a row a job has started from step 0 after its time limit.

The count is in a file, because an embedded etcd ends with the allocation.
"""

import contextlib
from pathlib import Path

from elastic_agent.platforms.slurm.step import JobStep
from rendezvous.records.base import Count, FrozenModel

# After this many starts from step 0, another requeue would only repeat the same steps.
MOST_FRESH_STARTS = 2


class _Count(FrozenModel):
    requeues: Count  # identifies the allocation that wrote the file
    fresh_starts: Count


class FreshStarts:
    """Every method blocks. If the file cannot be used, the count stays at 0."""

    def __init__(self, step: JobStep) -> None:
        self._path = Path(step.folder, f".slurm-{step.job}.fresh-starts")
        self._requeues = step.requeues

    def count_at_time_limit(self, *, began_at_step_0: bool) -> int:
        """Update and return the count. All agents of one allocation get the same answer."""
        earlier = self._read() if self._requeues else None
        if earlier and earlier.requeues == self._requeues:
            return earlier.fresh_starts
        count = earlier.fresh_starts + 1 if earlier and began_at_step_0 else 0
        record = _Count(requeues=self._requeues, fresh_starts=count)
        with contextlib.suppress(OSError):
            self._path.write_text(record.model_dump_json())
        return count

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _read(self) -> _Count | None:
        with contextlib.suppress(OSError, ValueError):
            return _Count.model_validate_json(self._path.read_bytes())
        return None
