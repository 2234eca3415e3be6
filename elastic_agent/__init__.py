"""A torchrun agent that keeps a fixed-size gang training through failures.

The names in `__all__` are public, and everything else is private. They are imported on first use,
because every torchrun on the machine imports this package to find the hook.
"""

import importlib.machinery
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elastic_agent.client.job_client import JobClient
    from elastic_agent.launch.api import ResilientAgent
    from elastic_agent.policy.model import RestartPolicy
    from elastic_agent.runtime.frameworks.storage import SnapshotStorage
    from elastic_agent.runtime.frameworks.trainers import prepare_trainer
    from elastic_agent.runtime.heartbeat import heartbeat
    from elastic_agent.runtime.recoverable import recoverable
    from elastic_agent.runtime.state.state import State

__all__ = [
    "JobClient",
    "ResilientAgent",
    "RestartPolicy",
    "SnapshotStorage",
    "State",
    "heartbeat",
    "prepare_trainer",
    "recoverable",
]

_HOMES = {
    "JobClient": "elastic_agent.client.job_client",
    "ResilientAgent": "elastic_agent.launch.api",
    "RestartPolicy": "elastic_agent.policy.model",
    "SnapshotStorage": "elastic_agent.runtime.frameworks.storage",
    "State": "elastic_agent.runtime.state.state",
    "heartbeat": "elastic_agent.runtime.heartbeat",
    "prepare_trainer": "elastic_agent.runtime.frameworks.trainers",
    "recoverable": "elastic_agent.runtime.recoverable",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _HOMES[name].startswith("elastic_agent.runtime."):
        _require_own_rendezvous(name)
    return getattr(importlib.import_module(_HOMES[name]), name)


def _require_own_rendezvous(name: str) -> None:
    """Raise if a user's module hides our package `rendezvous`, without running that module."""
    spec = importlib.util.find_spec("rendezvous")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    if spec and not importlib.machinery.PathFinder.find_spec("rendezvous.agent_port", folders):
        raise ImportError(
            f"elastic_agent.{name} needs torchrun-resilient's package `rendezvous`, but "
            f"{spec.origin or folders[0]} has that name and hides it. Rename yours, or import "
            f"{name} in a script in another folder."
        )
