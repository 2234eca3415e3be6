"""Deletes pods that keep their own replacements from starting."""

import logging
import time
from collections.abc import Set

from elastic_agent.platforms.kubernetes import affinity
from elastic_agent.platforms.kubernetes.api import Json
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.platforms.plain import EXIT_EXCLUDED

log = logging.getLogger(__name__)

# A pod that is still terminating this long after its grace period is on a node that is gone.
STUCK_AFTER = 15.0


class StuckPods:
    def __init__(self, pod: Pod) -> None:
        assert pod.job
        self._api, self._job = pod.api, pod.job
        self._terminating: dict[str, float] = {}  # when each UID was first seen terminating

    def delete(self, avoided: Set[str] | None) -> None:
        """`avoided` are the nodes that pods are kept off, or None if unknown. This blocks."""
        pods = self._api.pods(self._job.selector)
        terminating = [
            pod["metadata"]["uid"] for pod in pods if "deletionTimestamp" in pod["metadata"]
        ]
        self._terminating = {
            uid: self._terminating.get(uid, time.monotonic()) for uid in terminating
        }
        for pod in pods:
            if why := self._why_delete(pod, avoided):
                self._api.delete_pod(pod["metadata"]["name"], pod["metadata"]["uid"])
                log.info("pod %s has been deleted: %s.", pod["metadata"]["name"], why)

    def _why_delete(self, pod: Json, avoided: Set[str] | None) -> str | None:
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        if since := self._terminating.get(metadata["uid"]):
            limit = metadata.get("deletionGracePeriodSeconds", 30) + STUCK_AFTER
            return "it was stuck, terminating" if time.monotonic() - since > limit else None
        if avoided is None:
            return None
        if not node and affinity.avoided_by(pod) - avoided:
            return "it had no node, and may now have one that it was kept off"
        if node in avoided and _is_restarted_though_excluded(pod):
            return "its container was being restarted on an excluded node"
        return None


def _is_restarted_though_excluded(pod: Json) -> bool:
    return any(
        status.get("lastState", {}).get("terminated", {}).get("exitCode") == EXIT_EXCLUDED
        for status in pod["status"].get("containerStatuses", ())
    )
