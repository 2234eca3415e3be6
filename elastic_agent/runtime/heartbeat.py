"""`elastic_agent.heartbeat`."""

from elastic_agent.runtime.probe import worker_handle


def heartbeat() -> None:
    """Tell the agent that this worker is making progress.

    Collectives and `State.commit` already count as progress. Call `heartbeat` in long work that has
    neither, such as an evaluation on one rank or a wait for another service, so that the work is
    not taken for a hang or counted as lost time.

    You can call it on any rank, from any thread of the worker's own process, and as often as you
    like: it only increments a counter. A call in a child process, such as a data loader's worker,
    has no effect. Under another launcher it does nothing.
    """
    worker_handle().beats += 1
