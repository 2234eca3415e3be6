"""Aborts a worker's process groups, so that it can make new ones. Uses torch's private names."""

import contextlib
import gc
import os
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import torch
from torch.distributed import distributed_c10d

from elastic_agent.boot._resilient_probe.backends import gpu_backend
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.threads import in_thread

_DESTRUCTOR_WAIT = 0.1


class Groups:
    def __init__(self) -> None:
        self._c10d: Any = distributed_c10d
        self._gloo_sockets: set[str] = set()
        self._gloo_backends: dict[str, object] = {}  # by group name
        self._before_new_group: set[str] | None = None
        self._excepthook = sys.excepthook

    @contextlib.contextmanager
    def tracked(self) -> Iterator[None]:
        """Record which sockets gloo opens, so that `abort` leaves the script's own alone."""
        original = self._c10d._new_process_group_helper

        def helper(
            size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if "gloo" not in str(backend) and str(backend) != "undefined":
                return original(size, rank, ranks, backend, *args, **kwargs)
            self._before_new_group = before = set(_sockets())
            try:
                group, store = original(size, rank, ranks, backend, *args, **kwargs)
            finally:
                self._gloo_sockets |= _sockets().keys() - before
                self._before_new_group = None
            self._hold_backend(group)
            return group, store

        self._c10d._new_process_group_helper = helper
        try:
            yield
        finally:
            self._c10d._new_process_group_helper = original
            self._gloo_backends.clear()

    def abort(self) -> None:
        """Wake the threads that wait for a peer. Call this from any thread, as often as needed.

        Afterwards NCCL's collectives return garbage, and raise nothing. Neither gloo nor the store
        can be aborted, so their sockets are shut down instead.
        """
        before = self._before_new_group
        store_port = worker_handle().store_port
        for name, fd in _sockets().items():
            with contextlib.suppress(OSError), _borrowed(fd) as connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    is_gloos = name in self._gloo_sockets or (before and name not in before)
                    if connection.getpeername()[1] == store_port or is_gloos:
                        connection.shutdown(socket.SHUT_RDWR)
        if self._c10d.is_initialized():
            # The main thread may be destroying the groups at this moment.
            with contextlib.suppress(Exception):
                self._abort_communicators()
            with contextlib.suppress(Exception):
                # The abort also unregisters the groups, so do not destroy them before or after.
                self._c10d._abort_process_group()

    def forget(self) -> None:
        """Reset torch to its state before the first group. Raises if the CUDA context is dead."""
        self.abort()
        if self._c10d.is_initialized():
            self._c10d.destroy_process_group()
        for gpu in _gpus_in_use():
            torch.cuda.synchronize(gpu)
        # Groups are named by counting, so a survivor must count from 0 as a newcomer does.
        self._c10d._world.group_count = 0
        self._gloo_sockets.clear()
        sys.excepthook = self._excepthook  # Each `init_process_group` wraps the hook once more.
        _forget_meshes()
        gc.collect()
        # A cached block can be reused only by the stream that allocated it, and FSDP takes new
        # streams in each round. A health check or a new worker may also need the memory.
        torch.cuda.empty_cache()
        # A send on a closed socket waits for gloo's whole timeout, and the backend's destructor
        # waits for that send. So run the destructor in a thread, and wait for it only briefly.
        backends, self._gloo_backends = self._gloo_backends, {}
        destructor = threading.Thread(target=backends.clear, name="resilient-gloo", daemon=True)
        destructor.start()
        destructor.join(_DESTRUCTOR_WAIT)

    def _abort_communicators(self) -> None:
        """Abort all NCCL communicators at once, each in a thread of its own.

        An abort waits for the GPU, and so for a collective that blocks in another communicator.
        torch aborts one group after another, and would never get to that other communicator.
        """
        backends = [gpu_backend(self._c10d, group) for group in list(self._c10d._world.pg_names)]
        futures.wait([in_thread(backend.abort) for backend in backends if backend is not None])

    def _hold_backend(self, group: Any) -> None:
        """Keep a reference to the group's gloo backend, so that DDP never drops the last one.

        Dropping the last reference joins gloo's threads, which may need the GIL. DDP's reducer does
        so with the GIL held, and deadlocks. The backend's own Python object releases the GIL.
        """
        live = set(self._c10d._world.pg_names.values())
        self._gloo_backends = {name: b for name, b in self._gloo_backends.items() if name in live}
        # This rank may not be in the group, or the backend may not be one of torch's own.
        with contextlib.suppress(AttributeError, RuntimeError):
            self._gloo_backends[group.group_name] = group._get_backend(torch.device("cpu"))


def _gpus_in_use() -> list[int]:
    """Return the GPUs that have a context. The current one has none if the script never set it."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    native: Any = torch._C
    return [gpu for gpu in range(count) if native._cuda_hasPrimaryContext(gpu)]


def _forget_meshes() -> None:
    """Clear DTensor's caches. An old mesh equals a new one, so they would yield the old groups."""
    if (tensor := sys.modules.get("torch.distributed.tensor")) is None:
        return
    tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
    planning = sys.modules["torch.distributed.tensor._redistribute"]
    planning._gen_transform_infos.cache_clear()
    getattr(planning, "clear_redistribute_planner_cache", lambda: None)()


def _sockets() -> dict[str, int]:
    """Return this process's socket descriptors, keyed by inode, since numbers get reused."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (name := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found[name] = int(fd)
    return found


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    """Use a descriptor as a socket, without closing it or changing whether it blocks.

    If the script has set a default socket timeout, `socket.socket` alone makes it non-blocking.
    """
    was_blocking = os.get_blocking(fd)
    connection = socket.socket(fileno=fd)
    try:
        os.set_blocking(fd, was_blocking)
        yield connection
    finally:
        connection.detach()
