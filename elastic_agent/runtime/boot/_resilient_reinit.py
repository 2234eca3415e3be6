"""Lets a script destroy its process group and make another within one round.

The agent's store outlives the first group, and the second would use the same keys: a rank that is
early reads a peer's old address, and fails. So each later group gets a prefix, which all its ranks
arrive at by counting. This replaces the global `rendezvous` of torch's `distributed_c10d`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # every worker imports this, and not every worker imports `typing`
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_C10D = "torch.distributed.distributed_c10d"


def install() -> None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    groups.begin_round()
    if _C10D in sys.modules:  # in a warm worker
        groups.patch(sys.modules[_C10D])
    else:
        sys.meta_path.insert(0, _ImportHook(groups))


class _Groups:
    """The process groups that this process has made on the agent's store."""

    def begin_round(self) -> None:
        self._port = os.environ.get("MASTER_PORT")
        self._world_size = os.environ.get("WORLD_SIZE")
        self._made: dict[int, int] = {}  # by size, since only some ranks may join a smaller one

    def patch(self, c10d: Any) -> None:
        original = c10d.rendezvous

        def rendezvous(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
            for store, rank, size in original(*args, **kwargs):
                prefix = self._next_prefix(size) if self._is_the_agents(store) else None
                yield c10d.PrefixStore(prefix, store) if prefix else store, rank, size

        c10d.rendezvous = rendezvous

    def _is_the_agents(self, store: Any) -> bool:
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(getattr(store, "port", "")) == self._port

    def _next_prefix(self, size: int) -> str | None:
        """The first group gets no prefix, so that it can include a process that lacks this hook."""
        if size == 1:
            return f"alone/{os.urandom(8).hex()}"
        first = not self._made or (size not in self._made and str(size) == self._world_size)
        self._made[size] = self._made.get(size, 0) + 1
        return None if first else f"group/{size}/{self._made[size]}"


groups = _Groups()


class _ImportHook:
    """Waits for the script to import torch, which it may want to configure first."""

    def __init__(self, groups: _Groups) -> None:
        self._groups = groups

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _C10D:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._patch_after(spec.loader)
                return spec
        return None

    def _patch_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _C10D and self in sys.meta_path:
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                if hasattr(module, "rendezvous"):
                    self._groups.patch(module)

        loader.exec_module = exec_module
