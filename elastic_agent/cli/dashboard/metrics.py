"""Jobs as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elastic_agent.client.views import Json

PHASES = ("waiting", "running", "restarting", "succeeded", "failed", "stopped", "abandoned")


def exposition(jobs: Sequence[tuple[Json, Json]] | None) -> bytes:
    """`jobs` has the status and the history of each, or is None if the store cannot be read."""
    registry = CollectorRegistry()
    registry.register(_Jobs(jobs))
    return generate_latest(registry)


class _Jobs(Collector):
    def __init__(self, jobs: Sequence[tuple[Json, Json]] | None) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "resilient_store_up", "Whether etcd answers.", self._jobs is not None
        )
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for status, history in self._jobs or ():
            for name, text, labels, value in _samples(status, history):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                # Prometheus keeps the label `job` for itself.
                family = kind(f"resilient_{name}", text, labels=["job_id", *labels])
                families.setdefault(name, family).add_metric(
                    [status["job"], *labels.values()], value
                )
        yield from families.values()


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
    yield "stragglers", "Ranks that hold the others up.", {}, len(status["stragglers"])
    for straggler in status["stragglers"]:
        labels = {"node": straggler["node"], "rank": str(straggler["rank"])}
        yield "straggler", "1 for each rank that holds the others up.", labels, 1
    yield "stalled", "1 after 5 minutes without progress.", {}, status["progress"]["stalled"]
    yield "failed_saves_total", "Checkpoints that could not be saved.", {}, status["failed_saves"]
    yield "provider_failing", "1 while the provider fails.", {}, bool(status["provider_problem"])
    yield "time_lost_seconds", "Lost in the rounds that are kept.", {}, history["time_lost"]
    if history["goodput"] is not None:
        yield "goodput_ratio", "The share of time that was not lost.", {}, history["goodput"]
    for node, causes in history["faults_by_node"].items():
        for cause, count in causes.items():
            yield (
                "faults",
                "Causes of the rounds that are kept.",
                {"node": node, "cause": cause},
                count,
            )
