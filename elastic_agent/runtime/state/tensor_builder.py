"""Builds the tensor that a `Reference` stands for, in the script's own memory if possible."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.structure import Reference
from elastic_agent.runtime.checkpoints.tensors import as_storage, is_dense, layout_of
from elastic_agent.runtime.snapshots import pages
from elastic_agent.runtime.state import sharding, stateful
from elastic_agent.runtime.state.originals import Place, parameters_by_place


class TensorBuilder:
    """Builds the tensors of one snapshot. The rank's own GPU must be current."""

    def __init__(
        self, objects: Mapping[str, Any], originals: Mapping[Place, Any], *, may_keep_values: bool
    ) -> None:
        """With `may_keep_values`, a built tensor may use the memory that `build` is given."""
        states = {name: m.state_dict() for name, m in stateful.modules_among(objects).items()}
        self._in_modules = dict(stateful.named_tensors(states))
        self._originals = {**parameters_by_place(objects), **originals}
        self._meshes, self._may_keep_values = sharding.Meshes(objects), may_keep_values
        self._built: dict[str, torch.Tensor] = {}
        # The live storage for each saved one (`Reference.storage`), and the reverse, by address.
        self._storages: dict[str | None, torch.UntypedStorage] = {}
        self._owners: dict[tuple[torch.device, int], str | None] = {}

    def build(self, reference: Reference, values: torch.Tensor | None) -> Any:
        """`values` is the tensor of that name in the snapshot, if one is stored."""
        if reference.same_as in self._built:
            return self._built[reference.same_as]
        if reference.storage_of:
            assert values is not None
            return as_storage(self._dense(reference, values), reference.storage_of)
        with torch.no_grad():
            tensor = self._filled(reference, values)
            if tensor is None:
                tensor = self._new(reference, values)
        if reference.requires_grad is not None and tensor.is_leaf:
            tensor.requires_grad = reference.requires_grad
        vars(tensor).update(reference.attributes or {})
        self._built[reference.name] = tensor
        return tensor

    def _filled(self, reference: Reference, values: torch.Tensor | None) -> torch.Tensor | None:
        """Fill the script's own tensor and return it, if there is one that can take the values."""
        original = self._original_of(reference)
        # Copying straight into a module's tensor saves a second copy, in newly mapped memory.
        live = self._in_modules.get(reference.name) if original is None else original
        if live is None or sharding.sharding_of(live) != reference.sharding:
            return None
        local = sharding.local_of(live)
        if reference.subclass is not None:
            if original is not None:
                local.copy_(reference.subclass)
            return original
        assert values is not None
        if not is_dense(local):
            return None
        if original is None:
            if not _can_take(local, reference, values):
                return None
        elif self._owners.get(_address(local), reference.storage) != reference.storage:
            return None  # The original shares memory that the saved tensor did not share.
        elif not (_can_take(local, reference, values) and self._is_in_place(local, reference)):
            local.data = self._dense(reference, values)
            return original
        _copy(local.detach(), values)
        self._note_storage(local, reference)
        filled: torch.Tensor = live
        return filled

    def _original_of(self, reference: Reference) -> torch.Tensor | None:
        if reference.is_of_an_earlier_format:
            is_in_a_module = reference.name in self._in_modules
            return None if is_in_a_module else self._trained_by_name.get(reference.name)
        original = self._originals.get(reference.original or ())
        return original if isinstance(original, torch.Tensor) else None

    @cached_property
    def _trained_by_name(self) -> dict[str, torch.Tensor]:
        """Formats 1 and 2 do not mark originals, so every tensor that is trained counts as one."""
        return {
            ".".join(str(key).strip("'") for key in place): tensor
            for place, tensor in self._originals.items()
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad
        }

    def _new(self, reference: Reference, values: torch.Tensor | None) -> torch.Tensor:
        tensor: torch.Tensor = reference.subclass
        if tensor is None:
            assert values is not None
            tensor = self._dense(reference, values)
        if reference.sharding:
            mesh = self._meshes.matching(reference.sharding[0], reference.mesh)
            tensor = sharding.from_shard(tensor, mesh, reference.sharding)
        if reference.is_parameter:
            return torch.nn.Parameter(tensor, requires_grad=bool(reference.requires_grad))
        return tensor

    def _dense(self, reference: Reference, values: torch.Tensor) -> torch.Tensor:
        """Make a tensor with the saved strides, which shares its storage as it did."""
        is_new_storage = reference.storage not in self._storages
        if reference.layout is None or (is_new_storage and reference.layout == layout_of(values)):
            if reference.device == "cpu" and not self._may_keep_values:
                tensor = _clone_on_host(values)
            else:
                tensor = values.to(reference.device, copy=not self._may_keep_values)
        else:
            stride, offset, size = reference.layout
            storage = self._storages.get(reference.storage)
            if storage is None:
                storage = torch.UntypedStorage(size, device=reference.device)
            tensor = torch.empty(0, dtype=values.dtype, device=storage.device)
            _copy(tensor.set_(storage, offset, values.shape, stride), values)
        self._note_storage(tensor, reference)
        return tensor

    def _is_in_place(self, tensor: torch.Tensor, reference: Reference) -> bool:
        """Whether `tensor` has the saved strides, and is in the storage that it must share."""
        if reference.layout is None:
            return True
        if (shared := self._storages.get(reference.storage)) is None:
            return tensor.stride() == reference.layout[0]
        is_shared = shared.data_ptr() == tensor.untyped_storage().data_ptr()
        return is_shared and layout_of(tensor) == reference.layout

    def _note_storage(self, tensor: torch.Tensor, reference: Reference) -> None:
        if tensor.numel():
            self._owners.setdefault(_address(tensor), reference.storage)
        if layout_of(tensor) == reference.layout:
            self._storages.setdefault(reference.storage, tensor.untyped_storage())


def _can_take(tensor: torch.Tensor, reference: Reference, values: torch.Tensor) -> bool:
    device = torch.empty(0, device=reference.device).device
    return (tensor.shape, tensor.dtype, tensor.device) == (values.shape, values.dtype, device)


def _clone_on_host(values: torch.Tensor) -> torch.Tensor:
    """Clone into huge pages. Faults on small pages take several times as long as the copy."""
    clone = torch.empty_like(values, device="cpu")
    pages.prepare(clone.data_ptr(), clone.nbytes)
    return clone.copy_(values)


def _copy(target: torch.Tensor, values: torch.Tensor) -> None:
    """Like `copy_`, but also for an expanded target, which has a stride of 0."""
    for dim, (length, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if stride == 0 and length > 1:
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values)


def _address(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()
