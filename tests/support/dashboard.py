"""A dashboard, and the records of jobs that would take too long to run for it."""

import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from rendezvous.core.gang import Decision, Gang, announce
from rendezvous.core.writes import changes_for
from rendezvous.records.agents import AgentRecord, Election, Seat
from rendezvous.records.base import Endpoint
from rendezvous.records.job import Event, Job
from rendezvous.records.nodes import NodeHistory
from rendezvous.records.spec import JobSpec, Task
from rendezvous.store import Put, write_in_batches
from tests.support.cluster import BIN
from tests.support.etcd import settings_for, with_store

_TOKENS = {}  # by the address of each dashboard that `serve` has started


def serve(cluster, *flags, env=None):
    """Return the server, and its URL without the token."""
    line = (BIN / "resilient", "dashboard", "--port", "0", *flags)
    server = cluster.execute(*line, node="dashboard", env=env)
    url, token = server.says(r"serving (http://127\.0\.0\.1:\d+/)\?token=(\w+)\n").groups()
    _TOKENS[urlsplit(url).netloc] = token
    return server, url


def token_of(url):
    return _TOKENS[urlsplit(url).netloc]


def printed_url(url):
    return f"{url}?token={token_of(url)}"


def get(url, *, with_token=True, headers=None, data=None):
    """Return the body. A request to a dashboard has that dashboard's token by default."""
    headers = headers or {}
    if with_token and urlsplit(url).netloc in _TOKENS:
        headers = {"Authorization": f"Bearer {token_of(url)}"} | headers
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, data, headers)) as answer:
        return answer.read().decode()


def scrape(url):
    """The values by their metric's name and labels. The job's id comes first of those."""
    families = text_string_to_metric_families(get(f"{url}metrics", with_token=False))
    return {
        (s.name, *sorted(s.labels.values(), key=lambda v: v != s.labels["job_id"])): s.value
        for family in families
        for s in family.samples
    }


def records_of(job_id, nodes="ab", *, gone=(), causes=(), phase="running", stragglers=(), **fields):
    """A job of the last hour, with a restart for each of `causes`."""
    keys, task = settings_for("", job_id).keys, Task(role="r", script="s")
    spec = JobSpec(size=len(nodes), workers_per_seat=8, policy={"max_restarts": "5"})
    fields["nodes"] = {one.node: NodeHistory(stragglers=[one]) for one in stragglers}
    job, changes, moment = Job(run="r", spec=spec, **fields), {}, time.time() - 3600
    where = [{"agent": node, "node": node, "address": "10.0.0.1", "task": task} for node in nodes]
    members = {
        one["agent"]: AgentRecord(**one, run="r") for one in where if one["node"] not in gone
    }

    def decide(decision, after):
        nonlocal job, moment
        moment += after
        for change in changes_for(keys, Gang(job, members), decision, moment):
            changes[change.key] = change
        job = Job.decode(keys.job, changes[keys.job].value)

    def start():
        event = Event(type="started", round=job.round, message="all seats filled.")
        decide(Decision(job.replace(phase="running"), events=(event,)), after=20)

    start()
    for cause in causes:
        decide(Decision(job.replace(phase="restarting", cause=cause)), after=2400 / len(causes))
        event = Event(type="restarting", round=job.round, message=f"{cause}.", cause=cause)
        decide(Decision(job.replace(phase="waiting", round=job.round + 1), events=(event,)), 5)
        start()
    records = {
        keys.seat(one["agent"]): Seat(**one, number=number, role_index=number)
        for number, one in enumerate(where)
    }
    if phase == "running":
        records |= {keys.member(agent): member for agent, member in members.items()}
        records[keys.election] = Election(agent=nodes[0], beacon=Endpoint(address="x", port=1))
    elif phase != "abandoned":
        decide(announce(job.replace(phase=phase, reason=f"the job {phase}.")), after=60)
    return [*changes.values(), *(Put(key, record.encode()) for key, record in records.items())]


def store(endpoint, *jobs):
    changes = [change for records in jobs for change in records]
    with ThreadPoolExecutor(1) as thread:  # Playwright has an event loop in this one.
        thread.submit(
            with_store, endpoint, lambda etcd: write_in_batches(etcd, changes, {})
        ).result()
