"""The table of metrics, from what the dashboard serves for a job that has every metric."""

from prometheus_client.parser import text_string_to_metric_families

from elastic_agent.cli.dashboard import metrics
from scripts.manual.markdown import table

_STATUS = {
    "job": "job",
    "phase": "running",
    "restarts": 0,
    "budget_used": 0,
    "size": 1,
    "seats": [{"state": "running"}],
    "spares": [],
    "excluded": [],
    "stragglers": [{"node": "node", "rank": 0}],
    "progress": {"stalled": False},
    "provider_problem": None,
    "failed_saves": 0,
}
_HISTORY = {
    "account": {"training": 1},
    "time_lost": 0,
    "goodput": 1,
    "faults_by_node": {"node": {"crash": 1}},
}


def sections() -> dict[str, str]:
    served = metrics.exposition([metrics.families(_STATUS, _HISTORY)]).decode()
    rows = {}
    for family in text_string_to_metric_families(served):
        sample = family.samples[0]
        labels = ", ".join(f"`{label}`" for label in sorted(sample.labels) if label != "job_id")
        rows[sample.name] = (f"`{sample.name}`", family.type, labels, family.documentation)
    if missing := [name for name in metrics.HELP if f"resilient_{name}" not in rows]:
        raise ValueError(f"the sample job in this module has no value for {missing}")
    return {"metrics": table(("Metric", "Type", "Labels", "Meaning"), rows.values())}
