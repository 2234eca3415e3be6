"""Names the writers of a checkpoint folder, so that the rounds of one run can be put in order.

The order does not depend on what the folder says. So a round that could not reach the folder when
it began can still tell an earlier round's name from a later one's.
"""


def writer_name(session: str, run: str, restarts: int) -> str:
    """Under another launcher there is no run, and so no order."""
    return f"{session} {run} {restarts}" if run else session


def is_earlier(writer: str, than: str) -> bool:
    """Whether both are rounds of one run, and `writer` is the earlier round."""
    match writer.split(" "), than.split(" "):
        case [_, run, restarts], [_, other_run, other_restarts] if run == other_run:
            return restarts.isdecimal() and int(restarts) < int(other_restarts)
    return False
