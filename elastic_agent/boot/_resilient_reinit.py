"""Lets a script destroy its process group and make another within one round.

The agent's store outlives the first group, and the second would use the same keys: an early rank
would read a peer's old address, and fail. So each later group gets a key prefix, which its ranks
agree on by counting. This wraps the global `rendezvous` in torch's `distributed_c10d`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # every worker imports this, and not every worker imports `typing`
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from ._resilient_probe.worker_handle import WorkerHandle

_C10D = "torch.distributed.distributed_c10d"


def install() -> None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        groups = _Groups()
        groups.begin_round()
        __import__("_resilient_store").install()
        __import__("_resilient_import_hook").after_import(_C10D, "rendezvous", groups.wrap)


class _Groups:
    """The process groups that this process has made on the agent's store."""

    def __init__(self) -> None:
        self._store, self._probe = __import__("_resilient_store"), __import__("_resilient_probe")
        self._handle: WorkerHandle = self._probe.handle
        self._handle.on_new_round = self.begin_round

    def begin_round(self) -> None:
        self._store.begin_round()
        self._handle.store_port = self._store.port
        self._world_size = os.environ.get("WORLD_SIZE")
        self._made: dict[int, int] = {}  # by size, since only some ranks may join a smaller one

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        c10d = sys.modules[_C10D]

        def rendezvous(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
            # Tell the probe the backend of our caller, `init_process_group`, before it can fail.
            self._probe.note_transport(sys._getframe(1).f_locals.get("backend", ""))
            for store, rank, size in original(*args, **kwargs):
                prefix = self._next_prefix(size) if self._is_the_agents(store) else None
                yield c10d.PrefixStore(prefix, store) if prefix else store, rank, size

        return rendezvous

    def _is_the_agents(self, store: Any) -> bool:
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return bool(getattr(store, "port", None) == self._store.port)

    def _next_prefix(self, size: int) -> str | None:
        """The first group gets no prefix, so that it can include a process that lacks this hook."""
        if size == 1:
            return f"alone/{os.urandom(8).hex()}"
        first = not self._made or (size not in self._made and str(size) == self._world_size)
        self._made[size] = self._made.get(size, 0) + 1
        return None if first else f"group/{size}/{self._made[size]}"
