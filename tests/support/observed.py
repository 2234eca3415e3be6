"""Facts about a test's job, from `resilient status` and `resilient history`."""

from elastic_agent import JobClient
from tests.support.cluster import until
from tests.support.etcd import stored


def history(cluster):
    return JobClient(cluster.endpoint, cluster.job_id).history()


def events(cluster):
    return history(cluster)["events"]


def restores(cluster):
    """Return the step that each round has restored, and from where."""
    return [(r["restored_step"], r["restored_from"]) for r in history(cluster)["rounds"]]


def ended_round(cluster, number):
    """Wait for a round to end, and return its entry in the history."""

    def entry():
        rounds = history(cluster)["rounds"]
        return next((r for r in rounds if r["round"] == number and r["ended"]), None)

    return until(entry, f"round {number} to end")


def cause_of(cluster, number, *fields):
    cause = ended_round(cluster, number)["cause"]
    return tuple(cause[field] for field in fields)


def until_spare(cluster, node):
    until(lambda: node in [spare["node"] for spare in cluster.status()["spares"]], "a spare")


def until_seats_filled(cluster, count):
    """Wait until the job waits for agents, with only `count` seats taken."""

    def is_so():
        status = cluster.status()
        ready = [seat for seat in status["seats"] if seat["state"] == "ready"]
        return status["phase"] == "waiting" and len(ready) == count

    until(is_so, f"the job to wait with {count} seats filled")


def until_finished(cluster, seat):
    until(lambda: cluster.status()["seats"][seat]["state"] == "finished", "a seat to finish")


def until_warm(cluster, kind="seats"):
    """Wait until the job's status shows a ready fork server on all "seats" or all "spares"."""

    def are_warm():
        agents = JobClient(cluster.endpoint, cluster.job_id).status()[kind]
        return agents and all(agent["warm"] for agent in agents)

    until(lambda: "job" in stored(cluster), "the job's record")
    until(are_warm, "warm starts")


def excluded(cluster):
    """The reason for each excluded node."""
    return {entry["node"]: entry["reason"] for entry in cluster.status()["excluded"]}
