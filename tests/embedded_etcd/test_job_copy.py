"""What the copy of a job that a scheduler keeps leaves out, and what it still holds."""

import asyncio
import json
from typing import Annotated, Literal, get_args, get_origin

import pytest

from rendezvous.embedded.job_copy import JobCopy
from rendezvous.keys import Keys
from rendezvous.records.agents import RoundProgress, Seat
from rendezvous.records.base import FrozenModel
from rendezvous.records.faults import Fault
from rendezvous.records.job import Job
from rendezvous.records.nodes import Exclusion
from rendezvous.records.spec import JobSpec
from rendezvous.store import Put
from rendezvous.store.memory import MemoryStore
from tests.support.cluster import ROOT

KEYS = Keys("/prefix", "team/train")
CANARY = "canary"
# All the text in the copied records that a resumed job can do without.
LEFT_OUT = {
    "job": """
        reason outcome changes.moved training.started_over layout.other_arguments cause.error
        cause.detail cause.advice lineage.previous.reason resume_checks.warning
        code.failed_update search.network_test.bad_nodes
        state.stall state.loss state.missed_save state.request.error
        bad_steps.latest.what bad_steps.trial.bad_step.what bad_steps.replicas_differ
    """,
    "exclusion": "reason aliases",
    "progress": "state.stall",
}


def filled(annotation, path):
    """A value with every field set. Each text is its own path."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return arguments[0]
    if origin is dict:
        return {filled(arguments[0], "key"): filled(arguments[1], path)}
    if origin is tuple:
        return tuple(filled(argument, path) for argument in arguments if argument is not ...)
    if origin is Annotated or arguments:  # or a union
        return filled(arguments[0], path)
    if issubclass(annotation, FrozenModel):
        fields = annotation.model_fields.items()
        return annotation(**{name: filled(f.annotation, f"{path}.{name}") for name, f in fields})
    return {str: f"<{path}>", bool: False, int: 1, float: 1.0}[annotation]


def texts_in(*records):
    words = (word for record in records for word in record.model_dump_json().split('"'))
    return {word[1:-1] for word in words if word.startswith("<") and word != "<key>"}


def copy_of(job, *, seat=None, exclusion=None, progress=None):
    records = {
        KEYS.job: job,
        KEYS.seat("a"): seat,
        KEYS.exclusion("b"): exclusion,
        KEYS.round_progress(job.round): progress,
    }

    async def read():
        store = MemoryStore(leases_expire=False)
        await store.write([Put(key, one.encode()) for key, one in records.items() if one], {})
        return await JobCopy.read(store, KEYS, is_suspended=False)

    return JobCopy.decode("copy", asyncio.run(read()).encode())


def test_every_text_is_either_needed_and_kept_or_known_to_be_left_out():
    """List a new field above, or in `_COPIED_TEXT` if it can never quote a worker."""
    job = filled(Job, "job").replace(phase="running")
    others = {
        "seat": filled(Seat, "seat"),
        "exclusion": filled(Exclusion, "exclusion"),
        "progress": filled(RoundProgress, "progress"),
    }
    left_out = texts_in(job, *others.values()) - texts_in(copy := copy_of(job, **others))
    assert left_out == {f"{name}.{path}" for name in LEFT_OUT for path in LEFT_OUT[name].split()}
    assert len(copy.job.warnings) == len(job.warnings)
    assert (copy.job.counters, copy.job.account) == (job.counters, job.account)
    assert copy.job.search.network_test.bad_nodes.keys() == job.search.network_test.bad_nodes.keys()


@pytest.mark.parametrize("phase", ["restarting", "running", "failed"])
def test_a_workers_error_is_nowhere_but_where_it_happened_is_still_told(phase):
    error = f"ValueError: {CANARY}"
    cause = Fault(kind="hardware", node="b", rank=1, exit_code=1, error=error, detail=error)
    job = Job(run="r", spec=JobSpec(size=2, workers_per_seat=1), phase=phase, cause=cause)
    job = job.replace(reason=f"{cause}.", outcome=str(cause))
    copy = copy_of(job, exclusion=Exclusion(node="b", reason=str(cause)))
    assert CANARY not in copy.encode().decode()
    assert "rank 1 on b exited with code 1 after a hardware fault" in copy.job.outcome
    assert copy.job.reason.startswith("the job failed: rank 1 on b") == (phase == "failed")
    assert copy.exclusions[0].why.startswith("a fault was found on it")


@pytest.mark.parametrize(("ordered_by", "is_kept"), [(None, True), ("job other", False)])
def test_only_an_operators_reason_for_an_exclusion_is_kept(ordered_by, is_kept):
    drained = Exclusion(node="b", reason=CANARY, order="drain", ordered_by=ordered_by)
    copy = copy_of(Job(run="r", spec=JobSpec(size=2, workers_per_seat=1)), exclusion=drained)
    assert (CANARY in copy.exclusions[0].why) == is_kept


@pytest.mark.parametrize("name", ["job-1.json", "job-1-d1bfdae.json"])
def test_an_earlier_versions_copy_loads_and_loses_its_error_when_it_is_saved_again(name):
    stored = json.loads((ROOT / "tests" / "compatibility" / "stored" / name).read_text())
    old = {"format": 1, "job_id": KEYS.job_id, "job": stored["job"] | {"secret": ""}}
    old["exclusions"] = [value for key, value in stored.items() if key.startswith("excluded/")]
    loaded = JobCopy.decode("copy", json.dumps(old).encode())
    assert b"ECC" in loaded.encode()
    saved = copy_of(loaded.job, exclusion=loaded.exclusions[0])
    assert b"ECC" not in saved.encode()
    assert (saved.job.round, saved.job.spec) == (loaded.job.round, loaded.job.spec)
