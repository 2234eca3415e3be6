"""Which run of a job this worker belongs to."""

import os

from elastic_agent.boot._resilient_trackers import RUN_VARIABLE


def run_id() -> str:
    """Return the run's id, or "" under another launcher."""
    return os.environ.get(RUN_VARIABLE, "")


def round_number() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0) + 1


def is_this_run(saved_by: str | None) -> bool:
    """Whether `saved_by` is the current run, so that loading its state is a restart."""
    return bool(saved_by) and saved_by == run_id()
