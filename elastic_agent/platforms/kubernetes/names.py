"""The host names that Kubernetes and the operators give to the pods of a job."""

import re

PEERS = 4

_FIRST = re.compile(r"(?P<stem>[^.]+?-)(?P<master>master-)?0(?P<domain>\..*)?")


def peers_of(first: str) -> list[str]:
    """Return the names of the pods that follow the first. The job may have fewer pods."""
    if not (match := _FIRST.fullmatch(first)):
        return []
    stem, start = (f"{match['stem']}worker-", 0) if match["master"] else (match["stem"], 1)
    return [f"{stem}{index}{match['domain'] or ''}" for index in range(start, start + PEERS)]
