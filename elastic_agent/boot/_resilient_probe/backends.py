"""Finds the backends of this worker's process groups, and asks each what it can do.

torch has two NCCL backends. The original one records its collectives in a flight recorder of its
own. Its rewrite, `ProcessGroupNCCL2`, is opt-in in torch 2.14 and the only one in 2.16. Neither
class derives from the other, and their names change between releases, so no class is tested here.

Each function is given the module `torch.distributed.distributed_c10d`, which the probe must not
import itself.
"""

from __future__ import annotations

from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class UnreadableBackendError(Exception):
    """The probe cannot tell whether a backend's collectives make progress."""


def gpu_backend(c10d: Any, group: Any) -> Any | None:
    """Return the backend that runs the group's collectives on a GPU's streams, if there is one.

    gloo accepts GPU tensors too, but does its work on the host.
    """
    if not c10d.is_nccl_available():
        return None
    try:
        backend = group._get_backend(c10d.torch.device("cuda"))
    except RuntimeError:
        return None
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return None if "cpu" in c10d.Backend.backend_capability.get(backend.name(), ()) else backend


def has_own_recorder(backend: Any) -> bool:
    """Whether NCCL's flight recorder has the backend's collectives, which it keys by `uid`."""
    return hasattr(backend, "uid")


def error_of(backend: Any) -> str | None:
    """Return "SUCCESS", "TIMEOUT" or another error's name, or None if the backend does not tell."""
    with suppress(AttributeError, RuntimeError):
        return str(backend.get_error().name)
    return None


def nccl_failure(c10d: Any) -> str | None:
    """Return "timeout" or "error" if NCCL's watchdog has given up on a collective, or else None.

    With its error handling off, the watchdog then counts the collective as ended, although the
    device still waits in it. So no counter would show the failure.
    """
    backends = (gpu_backend(c10d, group) for group in list(c10d._world.pg_names))
    errors = {error_of(backend) for backend in backends} - {None, "SUCCESS"}
    return None if not errors else "timeout" if errors == {"TIMEOUT"} else "error"


def sequence_number(c10d: Any, group: Any) -> int:
    """Return how many collectives the script has asked the group for."""
    with suppress(RuntimeError):  # Some releases refuse for a group that has several backends.
        return group._get_sequence_number_for_group()  # type: ignore[no-any-return]
    with suppress(RuntimeError, ValueError):
        backends = map(group._get_backend, group._device_types)
        return int(max(backend._get_sequence_number_for_group() for backend in backends))
    # A device mesh gives its unused dimensions to the backend "fake", which never communicates.
    if (name := c10d.get_backend(group)) == "fake":
        return 0
    raise UnreadableBackendError(f"the backend {name!r} does not count its collectives")
