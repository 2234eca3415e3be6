"""Reads from pods and events how an agent's container has exited. No I/O."""

import re
from collections.abc import Iterable
from datetime import datetime

from elastic_agent.platforms.kubernetes.api import Json, has_ended
from elastic_agent.platforms.kubernetes.pod import restarts_of

OOM_KILLED = "its container was OOM-killed"
KILLED = "its container exited with code 137, as one that is OOM-killed does"
# The operator re-creates a pod within this many seconds of the event about its failure.
RECREATED_WITHIN = 60

_EXITED = re.compile(r"Pod: [^.]+\.(\S+) exited with code 137")


def reasons(pod: Json, restarts: int) -> list[str] | None:
    """Return why the containers exited after `restarts` restarts, or None if they still run."""
    statuses = pod["status"].get("containerStatuses", ())
    ends = [status.get("state", {}).get("terminated") for status in statuses]
    is_waiting = any("waiting" in status.get("state", {}) for status in statuses)
    if restarts_of(pod) > restarts or is_waiting:
        ends += [status.get("lastState", {}).get("terminated") for status in statuses]
    if any(ends) or has_ended(pod):
        return [end.get("reason", "") for end in ends if end]
    return None


def was_killed(name: str, events: Iterable[Json], successor: Json | None, now: float) -> bool:
    """Whether a PyTorchJob's events show a kill. Its operator deletes a failed pod at once."""
    replaced = _seconds(successor["metadata"]["creationTimestamp"]) if successor else now
    return any(
        (match := _EXITED.fullmatch(event.get("message", "")))
        and match[1] == name
        and event.get("lastTimestamp")
        and _seconds(event["lastTimestamp"]) > replaced - RECREATED_WITHIN
        for event in events
    )


def _seconds(timestamp: str) -> float:
    return datetime.strptime(timestamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()
