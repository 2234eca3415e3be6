"""Ends a worker's process groups, so that it can make new ones. It uses torch's private names."""

import contextlib
import gc
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import distributed_c10d


class Groups:
    def __init__(self) -> None:
        self._c10d: Any = distributed_c10d
        self._gloo_sockets: set[str] = set()
        self._before_new_group: set[str] | None = None
        self._excepthook = sys.excepthook

    @contextlib.contextmanager
    def tracked(self) -> Iterator[None]:
        """Note which sockets gloo opens, so that the script's own are left alone."""
        original = self._c10d._new_process_group_helper

        def helper(
            size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if "gloo" not in str(backend) and str(backend) != "undefined":
                return original(size, rank, ranks, backend, *args, **kwargs)
            self._before_new_group = before = set(_sockets())
            try:
                return original(size, rank, ranks, backend, *args, **kwargs)
            finally:
                self._gloo_sockets |= _sockets().keys() - before
                self._before_new_group = None

        self._c10d._new_process_group_helper = helper
        try:
            yield
        finally:
            self._c10d._new_process_group_helper = original

    def abort(self) -> None:
        """Free the threads that wait for a peer. Call it from any thread, as often as needed.

        After this, NCCL's collectives return garbage, and raise nothing. gloo has no abort, and
        neither has the store, so their connections are shut down under them.
        """
        before, store_port = self._before_new_group, int(os.environ.get("MASTER_PORT", 0))
        for name, fd in _sockets().items():
            with contextlib.suppress(OSError), _borrowed(fd) as connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    is_gloos = name in self._gloo_sockets or (before and name not in before)
                    if connection.getpeername()[1] == store_port or is_gloos:
                        connection.shutdown(socket.SHUT_RDWR)
        if self._c10d.is_initialized():
            with contextlib.suppress(Exception):  # The main thread may be destroying them.
                self._c10d._abort_process_group()  # With no destroy before or after it.

    def forget(self) -> None:
        """Leave torch as it was before the first group. Raises if the CUDA context is dead."""
        self.abort()
        if self._c10d.is_initialized():
            self._c10d.destroy_process_group()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._c10d._world.group_count = 0  # Groups are named by counting, in newcomers too.
        self._gloo_sockets.clear()
        sys.excepthook = self._excepthook  # Each init wraps it.
        _forget_meshes()
        gc.collect()


def _forget_meshes() -> None:
    """DTensor caches its plans by mesh, and an old mesh equals a new one but has the old groups."""
    if (tensor := sys.modules.get("torch.distributed.tensor")) is None:
        return
    tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
    planning = sys.modules["torch.distributed.tensor._redistribute"]
    planning._gen_transform_infos.cache_clear()
    getattr(planning, "clear_redistribute_planner_cache", lambda: None)()


def _sockets() -> dict[str, int]:
    """This process's descriptors of sockets, by a name that is not reused."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (name := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found[name] = int(fd)
    return found


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    """Wrapping a socket makes it non-blocking, if the script has set a default timeout."""
    was_blocking = os.get_blocking(fd)
    connection = socket.socket(fileno=fd)
    try:
        os.set_blocking(fd, was_blocking)
        yield connection
    finally:
        connection.detach()
