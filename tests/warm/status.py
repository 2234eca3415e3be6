from elastic_agent import JobClient
from tests.support.cluster import until
from tests.support.etcd import stored


def until_warm(cluster, kind="seats"):
    """Wait until the job's status shows a ready fork server on all "seats" or all "spares"."""

    def are_warm():
        agents = JobClient(cluster.endpoint, cluster.job_id).status()[kind]
        return agents and all(agent["warm"] for agent in agents)

    until(lambda: "job" in stored(cluster), "the job's record")
    until(are_warm, "warm starts")
