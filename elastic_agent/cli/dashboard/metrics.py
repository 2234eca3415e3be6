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

Families = dict[bytes, bytes]  # the lines of samples, by their family's HELP and TYPE lines


def exposition(jobs: Sequence[Families] | None) -> bytes:
    """Return the body of /metrics. `jobs` is None if the store cannot be read."""
    up = GaugeMetricFamily("resilient_store_up", "Whether etcd answers.", jobs is not None)
    merged: dict[bytes, list[bytes]] = defaultdict(list)
    for job in (_rendered([up]), *(jobs or ())):
        for head, samples in job.items():
            merged[head].append(samples)
    return b"".join(head + b"".join(samples) for head, samples in merged.items())


def families(status: Json, history: Json) -> Families:
    found: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
    for name, text, labels, value in _samples(status, history):
        if name not in found:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            # Prometheus reserves the label `job`.
            found[name] = kind(f"resilient_{name}", text, labels=["job_id", *labels])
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


def _samples(status: Json, history: Json) -> Iterator[tuple[str, str, dict[str, str], float]]:
    for phase in PHASES:
        yield "phase", "1 for the job's phase.", {"phase": phase}, status["phase"] == phase
    yield "restarts_total", "Restarts of this run.", {}, status["restarts"]
    yield "budget_used", "Restarts that are charged to the budget.", {}, status["budget_used"]
    yield "size", "The number of seats.", {}, status["size"]
    for state, count in Counter(seat["state"] for seat in status["seats"]).items():
        yield "seats", "Seats, by their state.", {"state": state}, count
    yield "spares", "Agents that could take a seat.", {}, len(status["spares"])
    yield "excluded_nodes", "Nodes that are excluded.", {}, len(status["excluded"])
    # An ended job's records still name its last problems, which must not fire alerts.
    is_live = status["phase"] in LIVE_PHASES
    stragglers = status["stragglers"] if is_live else []
    yield "stragglers", "Ranks that hold the others up.", {}, len(stragglers)
    for straggler in stragglers:
        labels = {"node": straggler["node"], "rank": str(straggler["rank"])}
        yield "straggler", "1 for each rank that holds the others up.", labels, 1
    is_stalled, problem = status["progress"]["stalled"], status["provider_problem"]
    yield "stalled", "1 after 5 minutes without progress.", {}, is_live and is_stalled
    yield "failed_saves_total", "Checkpoints that could not be saved.", {}, status["failed_saves"]
    yield "provider_failing", "1 while the provider fails.", {}, is_live and bool(problem)
    for name, seconds in history["account"].items():
        yield "time_seconds", "The time since the launch, by class.", {"class": name}, seconds
    yield "time_lost_seconds", "All time but that of training.", {}, history["time_lost"]
    if history["goodput"] is not None:
        yield "goodput_ratio", "The share of time that was not lost.", {}, history["goodput"]
    for node, causes in history["faults_by_node"].items():
        for cause, count in causes.items():
            labels = {"node": node, "cause": cause}
            yield "faults", "Causes of the rounds that are kept.", labels, count
