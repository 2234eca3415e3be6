"""Jobs as Prometheus metrics. Each job is rendered by itself, so that its text can be cached.

Anyone may read the metrics without the token. So a label holds only a job's id, a node's name, a
rank or a word from a fixed list, and never an error, a reason or other free text.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from elastic_agent.client.views import LIVE_PHASES, Json

PHASES = (*LIVE_PHASES, "succeeded", "failed", "stopped", "abandoned")

# The manual's reference of the metrics is generated from these help texts.
STORE_UP_HELP = "1 if etcd answers. If it does not, this is 0 and there are no other metrics."
HELP = {
    "phase": "1 for the job's current phase, and 0 for each other phase.",
    "restarts_total": "The number of restarts in this run, including planned ones.",
    "budget_used": "The number of restarts that count against the restart budget.",
    "size": "The number of seats, which is the number of agents that run workers.",
    "seats": "The number of seats in each state. A state with no seats has no sample.",
    "spares": "The number of agents that have no seat and could take one.",
    "excluded_nodes": "The number of nodes that are excluded from the job.",
    "stragglers": "The number of ranks that slow the others down. 0 once the job has ended.",
    "straggler": "1 for each rank that slows the others down. Other ranks have no sample.",
    "stalled": "1 if a live job has made no progress since a `stalled` event, and otherwise 0.",
    "failed_saves_total": "The number of checkpoints that could not be saved in this run.",
    "provider_failing": "1 while the provider fails to get nodes for a live job, and otherwise 0.",
    "time_seconds": "The seconds since the run was launched, by what they were spent on.",
    "time_lost_seconds": "The seconds since the run was launched that were not spent training.",
    "goodput_ratio": "The fraction of the run's time that was spent training, from 0 to 1.",
    "faults": "The number of recent rounds whose end was blamed on each node, by cause.",
}

Families = dict[bytes, bytes]  # the lines of samples, by their family's HELP and TYPE lines


def exposition(jobs: Sequence[Families] | None) -> bytes:
    """Return the body of /metrics. `jobs` is None if the store cannot be read."""
    up = GaugeMetricFamily("resilient_store_up", STORE_UP_HELP, jobs is not None)
    merged: dict[bytes, list[bytes]] = defaultdict(list)
    for job in (_rendered([up]), *(jobs or ())):
        for head, samples in job.items():
            merged[head].append(samples)
    return b"".join(head + b"".join(samples) for head, samples in merged.items())


def families(status: Json, history: Json) -> Families:
    found: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
    for name, labels, value in _samples(status, history):
        if name not in found:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            # Prometheus reserves the label `job`.
            found[name] = kind(f"resilient_{name}", HELP[name], labels=["job_id", *labels])
        found[name].add_metric([status["job"], *labels.values()], value)
    return _rendered(found.values())


@dataclass(frozen=True)
class _Collector:
    family: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.family]


def _rendered(metrics: Iterable[Metric]) -> Families:
    texts = (generate_latest(_Collector(metric)).split(b"\n", 2) for metric in metrics)
    return {b"%s\n%s\n" % (help_, type_): samples for help_, type_, samples in texts}


def _samples(status: Json, history: Json) -> Iterator[tuple[str, dict[str, str], float]]:
    for phase in PHASES:
        yield "phase", {"phase": phase}, status["phase"] == phase
    yield "restarts_total", {}, status["restarts"]
    yield "budget_used", {}, status["budget_used"]
    yield "size", {}, status["size"]
    for state, count in Counter(seat["state"] for seat in status["seats"]).items():
        yield "seats", {"state": state}, count
    yield "spares", {}, len(status["spares"])
    yield "excluded_nodes", {}, len(status["excluded"])
    # An ended job's records still name its last problems, which must not fire alerts.
    is_live = status["phase"] in LIVE_PHASES
    stragglers = status["stragglers"] if is_live else []
    yield "stragglers", {}, len(stragglers)
    for straggler in stragglers:
        labels = {"node": straggler["node"], "rank": str(straggler["rank"])}
        yield "straggler", labels, 1
    is_stalled, problem = status["progress"]["stalled"], status["provider_problem"]
    yield "stalled", {}, is_live and is_stalled
    yield "failed_saves_total", {}, status["failed_saves"]
    yield "provider_failing", {}, is_live and bool(problem)
    for name, seconds in history["account"].items():
        yield "time_seconds", {"class": name}, seconds
    yield "time_lost_seconds", {}, history["time_lost"]
    if history["goodput"] is not None:
        yield "goodput_ratio", {}, history["goodput"]
    for node, causes in history["faults_by_node"].items():
        for cause, count in causes.items():
            labels = {"node": node, "cause": cause}
            yield "faults", labels, count
