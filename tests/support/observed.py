"""Facts about a test's job, from `resilient status` and `resilient history`."""

import json

from elastic_agent import JobClient
from tests.support.cluster import until
from tests.support.etcd import stored


def client(cluster):
    return JobClient(cluster.endpoint, cluster.job_id, cluster.conf)


def history(cluster):
    return client(cluster).history()


def events(cluster):
    return list(client(cluster).events(follow=False))


def until_job_exists(cluster):
    """Wait for the job's record, without which its status and history are errors."""
    until(lambda: "job" in stored(cluster), "the job's record")


def until_event(cluster, type_, round_):
    """Wait for an event of that type in that round, and return it."""

    def event():
        return next(
            (e for e in events(cluster) if (e["type"], e["round"]) == (type_, round_)), None
        )

    until_job_exists(cluster)
    return until(event, f"an event {type_!r} in round {round_}")


def registered_nodes(cluster):
    """The node of each agent that has a record in etcd."""
    records = [entry for key, entry in stored(cluster).items() if key.startswith("members/")]
    return [json.loads(record.value)["node"] for record in records]


def until_registered(cluster, node):
    until(lambda: node in registered_nodes(cluster), f"an agent on {node} to register")
    until_job_exists(cluster)


def restores(cluster):
    """Return the step that each round has restored, and from where."""
    return [(r["restored_step"], r["restored_from"]) for r in history(cluster)["rounds"]]


def restore_in(cluster, number):
    """Wait until a round has reported what it restored. Return the step, and from where."""

    def restore():
        found = restores(cluster)
        return len(found) >= number and found[number - 1][1] and found[number - 1]

    return until(restore, f"round {number} to report its restore")


def ended_round(cluster, number):
    """Wait for a round to end, and return its entry in the history."""

    def entry():
        rounds = history(cluster)["rounds"]
        return next((r for r in rounds if r["round"] == number and r["ended"]), None)

    until_job_exists(cluster)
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
    def has_finished():
        """A job has no seats until its first round begins."""
        seats = cluster.status()["seats"]
        return any(each["seat"] == seat and each["state"] == "finished" for each in seats)

    until(has_finished, f"seat {seat} to finish")


def until_warm(cluster, kind="seats"):
    """Wait until the job's status shows a ready fork server on all "seats" or all "spares"."""

    def are_warm():
        agents = client(cluster).status()[kind]
        return agents and all(agent["warm"] for agent in agents)

    until_job_exists(cluster)
    until(are_warm, "warm starts")


def excluded(cluster):
    """The reason for each excluded node."""
    return {entry["node"]: entry["reason"] for entry in cluster.status()["excluded"]}
