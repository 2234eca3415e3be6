"""Which run of a job this worker belongs to."""

import os

from elastic_agent.boot._resilient_trackers import RUN_VARIABLE


def run_id() -> str:
    """Return "" under another launcher."""
    return os.environ.get(RUN_VARIABLE, "")


def is_this_run(saved_by: str | None) -> bool:
    """Whether state that the run `saved_by` has saved is restored by a restart of that run."""
    return bool(saved_by) and saved_by == run_id()
