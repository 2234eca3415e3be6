"""The reference's docstrings and its written tables of JSON fields agree with the code."""

import asyncio
import json
import re
from typing import get_args

import pytest

import elastic_agent
from elastic_agent.cli.dashboard.metrics import PHASES
from elastic_agent.client import views
from elastic_agent.client.reading import read_history, read_view
from elastic_agent.diagnosis import diagnose
from elastic_agent.platforms import command
from elastic_agent.reporting.events import event_json
from rendezvous.records.account import TimeClass
from rendezvous.records.agents import AgentRecord, HealthStatus
from rendezvous.records.bad_steps import StepVerdict
from rendezvous.records.faults import Cause, Fault, Order
from rendezvous.records.job import Event, Job
from rendezvous.records.nodes import Exclusion, Request, Straggler
from rendezvous.records.spec import JobSpec, Task
from rendezvous.records.state import JobState, TimedStep
from rendezvous.settings import JoinRequest
from rendezvous.store import Put, write_in_batches
from rendezvous.store.memory import MemoryStore
from scripts.manual.reference import python_api
from tests.support.dashboard import records_of
from tests.support.etcd import settings_for
from tests.support.manual import DOCS, blocks_of

CRASH = Fault(kind="crash", node="a", rank=0, exit_code=1)
# The pages describe these objects elsewhere, or their keys are data.
OPAQUE = {"account", "faults_by_node", "events", "rounds[].cause", "rounds[].phases"}


def text_of(page):
    return (DOCS / "reference" / page).read_text()


def listed(page, *headings):
    """The names in the first column of the tables directly under these headings."""
    parts = re.split(r"(?m)^#+ (.*)\n", text_of(page))
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    cells = re.findall(r"(?m)^\| (.*?) \|", "".join(sections[heading] for heading in headings))
    return set(re.findall(r"`(.+?)`", " ".join(cells)))


def fields_of(value, path=""):
    """The paths of all fields in some JSON, such as `seats[].node`."""
    if path in OPAQUE or not isinstance(value, dict | list):
        return set()
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, f"{path}[]")}
    children = {f"{path}.{key}".lstrip("."): child for key, child in value.items()}
    return set(children).union(*(fields_of(child, name) for name, child in children.items()))


@pytest.fixture(scope="module")
def status_and_history():
    """A job that has a value for every optional object, and an item in every list of objects."""
    keys, step = settings_for("", "job").keys, TimedStep(step=1, time=1.0)

    def unseated(node, **fields):
        task = Task(role="r", script="s")
        record = AgentRecord(agent=node, node=node, address=node, task=task, run="r", **fields)
        return Put(keys.member(node), record.encode())

    records = [
        *records_of(
            "job",
            causes=[CRASH],
            stragglers=[Straggler(node="a", seat=0, rank=0, round=2)],
            state=JobState(snapshot=step, checkpoint=step),
        ),
        unseated("spare"),
        unseated("unfit", health=HealthStatus(unfit="a reason", failing_since=1), ready_for=2),
        Put(keys.exclusion("bad"), Exclusion(node="bad", reason="a reason").encode()),
    ]

    async def read():
        store = MemoryStore()
        await write_in_batches(store, records, {})
        view = await read_view(store, keys)
        return views.status(view), await read_history(store, keys, view)

    return asyncio.run(read())


def test_the_fields_of_status_are_listed(status_and_history):
    status, _ = status_and_history
    assert listed("status-and-history.md", "Status") | {"progress", "hang_limit"} == fields_of(
        status
    )
    assert listed("status-and-history.md", "Phases") == set(PHASES)


def test_the_fields_of_history_are_listed(status_and_history):
    _, history = status_and_history
    assert listed("status-and-history.md", "History") == fields_of(history)
    assert set(history["rounds"][0]["phases"]) <= listed(
        "status-and-history.md", "The cost of a round"
    )


@pytest.mark.parametrize(
    ("page", "values"),
    [
        ("status-and-history.md", TimeClass),
        ("metrics.md", TimeClass),
        ("metrics.md", Cause),
        ("events.md", Cause),
        ("events.md", StepVerdict),
        ("events.md", Order),
    ],
)
def test_one_line_names_every_value(page, values):
    lines = text_of(page).splitlines()
    assert any(all(f"`{value}`" in line for value in get_args(values)) for line in lines)


def test_the_types_of_events_are_listed():
    # The type allows every phase, but a round's start is announced as `started`.
    types = set(get_args(Event.model_fields["type"].annotation)) - {"running"}
    headings = ("Rounds and the job's outcome", "Nodes and etcd", "Training state", "Code")
    assert listed("events.md", *headings) == types


def test_the_fields_of_events_are_listed():
    event = Event(type="failed", round=1, message="", cause=CRASH, rule="r", node="a", time_lost=1)
    event = event.replace(step=1, rank=0, verdict="transient")
    fields = event_json("job", "run", event)
    assert listed("events.md", "Fields") == set(fields)
    assert listed("events.md", "The cause") == set(fields["cause"])


def test_the_example_event_is_what_a_job_would_send():
    [block] = blocks_of(DOCS / "reference" / "events.md")
    shown = json.loads(block.text)
    cause = Fault(**{key: value for key, value in shown["cause"].items() if key != "text"})
    event = Event(**shown | {"cause": cause})
    assert event_json(shown["job"], shown["run"], event) == shown


def test_the_fields_of_a_request_to_the_provider_are_listed(tmp_path):
    joined = JoinRequest(settings_for("", "job"), size=1, node="a")
    job = Job(run="r", spec=JobSpec(size=1, workers_per_seat=1))
    argv = ["tee", str(tmp_path / "request")]
    asyncio.run(command.submit(argv, joined, job, Request(round=1, reason=""), []))
    request = json.loads((tmp_path / "request").read_text())
    assert listed("policy.md", "The provider's command") == set(request)


@pytest.mark.parametrize("name", elastic_agent.__all__)
def test_every_public_argument_is_described(name):
    callables = python_api.callables_of(name)
    _, shared = callables[name]  # A class's docstring may describe arguments of several methods.
    for title, (function, docstring) in callables.items():
        parameters = set(python_api.parameters_of(function)) - {"*", "/"}
        arguments = {parameter.partition("=")[0] for parameter in parameters}
        described = re.search(r"(?ms)^Args:\n(.*?)(\n\n|\Z)", docstring)
        own = set(re.findall(r"(?m)^    (\S+): ", described[1] if described else ""))
        assert own <= arguments, title
        assert arguments - own <= set(re.findall(r"(?m)^- `(\w+)`", shared)), title


def test_every_exception_that_ends_a_job_or_that_a_docstring_names_is_explained():
    page = text_of("python-api.md")
    named = {name.rpartition(".")[2] for name in diagnose._FATAL}
    named |= set(re.findall(r"`(\w+Error)`", page))
    built_in = {"ConnectionError", "MemoryError", "OSError", "RuntimeError"}
    built_in |= {"TypeError", "ValueError"}
    assert named - built_in <= set(re.findall(r"(?m)^#### (\w+)", page))
