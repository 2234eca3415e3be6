from tests.support.cluster import until


def until_round_2_waits(cluster):
    def is_waiting():
        status = cluster.status()
        return (status["phase"], status["round"]) == ("waiting", 2) and status["waiting_for"]

    until(is_waiting, "round 2 to wait for an agent")
