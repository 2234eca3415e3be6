"""Compares the parameters that the script has declared as replicated, by DDP or `Replicate`.

Each rank puts one digest for each group of replicas into the round's store. Only if two digests
differ do the ranks count them, to find the odd one.
"""

import contextlib
import gc
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elastic_agent.runtime.checkpoints.tensors import bytes_of, entry_of, is_dense
from elastic_agent.runtime.snapshots.buffer import digest_of
from elastic_agent.runtime.state import sharding
from elastic_agent.runtime.state.resume_check.fingerprint import digest
from elastic_agent.runtime.store_collectives import StoreCollectives

Digests = Mapping[str, Sequence[str]]  # of the replicated tensors, by their group of ranks
# "odd": most replicas agree, and this one does not. "paired": one of two replicas is wrong.
# "by design": as with local SGD, no majority agrees, or two replicas differ in most tensors.
Standing = Literal["same", "odd", "paired", "by design"]


class Replicas:
    def __init__(self) -> None:
        self._groups_of_ddp: dict[int, str] | None = None  # by the parameter's id
        self._groups_of_meshes: dict[object, str] = {}

    def groups(self, parameters: Iterable[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
        """Return the replicated parameters, by group.

        Call this only after a step, as a script wraps its model in DDP after the restore.
        """
        if self._groups_of_ddp is None:
            self._groups_of_ddp = dict(_wrapped_by_ddp())
        groups = defaultdict(list)
        for parameter in parameters:
            group = self._groups_of_ddp.get(id(parameter)) or self._group_of_dtensor(parameter)
            if group and is_dense(local := sharding.local_of(parameter)) and local.numel():
                groups[group].append(parameter)
        return groups

    def _group_of_dtensor(self, tensor: Any) -> str:
        """The replicas are the ranks that differ only in the mesh's replicated dimensions."""
        if not sharding.is_dtensor(tensor):
            return ""
        mesh, placements = tensor.device_mesh, tensor.placements
        if (key := (id(mesh), placements)) not in self._groups_of_meshes:
            position = zip(mesh.get_coordinate() or (), placements, strict=False)
            index = tuple(slice(None) if how.is_replicate() else at for at, how in position)
            ranks = mesh.mesh[index].flatten().tolist() if index else []
            self._groups_of_meshes[key] = _name_of_group(ranks)
        return self._groups_of_meshes[key]


def digests_of(groups: Mapping[str, Sequence[torch.Tensor]]) -> Digests:
    """Hash live tensors. This waits for the GPU."""

    def of_tensor(tensor: torch.Tensor) -> str:
        values = sharding.local_of(tensor).detach().cpu().contiguous()
        return digest_of(entry_of(values), bytes_of(values))

    return {group: list(map(of_tensor, tensors)) for group, tensors in groups.items()}


class Vote:
    """One comparison. All ranks construct it, and then tell each other whether it `differs`."""

    def __init__(self, collectives: StoreCollectives, topic: str, digests: Digests) -> None:
        self._collectives, self._topic, self._digests = collectives, topic, digests
        self._own = {group: digest(" ".join(each).encode()) for group, each in digests.items()}
        firsts = {
            group: collectives.put_if_new(f"{topic}/{group}", [collectives.rank, own])
            for group, own in self._own.items()
        }
        self._leads = [group for group, (rank, _) in firsts.items() if rank == collectives.rank]
        self.differs = any(first != self._own[group] for group, (_, first) in firsts.items())

    def forget(self) -> None:
        """Delete the keys. Call this once all ranks have voted."""
        for group in self._leads:
            self._collectives.delete(f"{self._topic}/{group}")

    def count(self) -> Standing:
        """Return how this rank stands. If any rank `differs`, all ranks must call this.

        If any group differs by design, every rank gets that answer.
        """
        items = [*self._own, *(f"{group}/{own}" for group, own in self._own.items())]
        counts = self._collectives.counts(f"{self._topic}/count", dict.fromkeys(items, True))
        alike = {group: counts[f"{group}/{own}"] for group, own in self._own.items()}
        most = {f"{group}/most": 2 * alike[group] > counts[group] for group in self._own}
        majorities = self._collectives.counts(f"{self._topic}/majority", most)
        standings: set[Standing] = set()
        for group in self._own:
            if majorities[f"{group}/most"]:
                standings.add("same" if most[f"{group}/most"] else "odd")
            else:
                is_flaw = counts[group] == 2 and not self._differs_in_most_tensors(group)
                standings.add("paired" if is_flaw else "by design")
        if self._collectives.maximum(f"{self._topic}/design", [int("by design" in standings)])[0]:
            return "by design"
        return "odd" if "odd" in standings else "paired" if "paired" in standings else "same"

    def wait_for_all(self) -> None:
        self._collectives.barrier(f"{self._topic}/done")

    def _differs_in_most_tensors(self, group: str) -> bool:
        own, is_first = self._digests[group], group in self._leads
        self._collectives.put_long(f"{self._topic}/{group}/{is_first}", own)
        other = self._collectives.get_long(f"{self._topic}/{group}/{not is_first}")
        return 2 * sum(map(operator.ne, own, other)) > len(own) or len(own) != len(other)


def _wrapped_by_ddp() -> Iterator[tuple[int, str]]:
    """Find the wrappers on the heap, as neither a model nor its parameters refer to theirs."""
    classes: list[type] = [DistributedDataParallel]
    for known in classes:
        classes += known.__subclasses__()
    for wrapper in gc.get_referrers(*classes):
        if issubclass(type(wrapper), DistributedDataParallel):
            # The wrapper may be left over from an earlier round, or its constructor has failed.
            with contextlib.suppress(AttributeError, KeyError, ValueError):
                group = _name_of_group(dist.get_process_group_ranks(wrapper.process_group))
                yield from ((id(parameter), group) for parameter in wrapper._module_parameters)


def _name_of_group(ranks: Sequence[int]) -> str:
    return digest(repr(sorted(ranks)).encode()) if len(ranks) > 1 else ""
