"""`elastic_agent.heartbeat`."""

from elastic_agent.runtime.probe import worker_handle


def heartbeat() -> None:
    """Say that this worker is making progress, during long work that has no collectives.

    Call it from any thread of the worker's own process, on any rank, as often as you like: it only
    adds 1 to a counter. Under another launcher it does nothing.
    """
    worker_handle().beats += 1
