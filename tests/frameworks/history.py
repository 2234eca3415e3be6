"""What `resilient history` reports of a test's job."""

from elastic_agent import JobClient


def history_of(cluster):
    return JobClient(cluster.endpoint, cluster.job_id).history()


def restores(cluster):
    """Return the step that each round has restored, and from where."""
    return [(r["restored_step"], r["restored_from"]) for r in history_of(cluster)["rounds"]]
