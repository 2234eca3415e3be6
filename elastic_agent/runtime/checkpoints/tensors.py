"""Views of tensors as bytes, and of bytes as tensors, without a copy."""

import ctypes

import torch

from elastic_agent.runtime.snapshots.buffer import Entry


def entry_of(tensor: torch.Tensor) -> Entry:
    return Entry(str(tensor.dtype), list(tensor.shape), tensor.numel() * tensor.element_size())


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is fully described by its values, strides and storage."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def layout_of(tensor: torch.Tensor) -> tuple[tuple[int, ...], int, int]:
    """Return a tensor's strides, its offset in its storage, and that storage's size in bytes."""
    return tensor.stride(), int(tensor.storage_offset()), tensor.untyped_storage().nbytes()


def dtype_of(entry: Entry) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, entry.dtype.removeprefix("torch."))
    return dtype


def as_tensor(entry: Entry, data: memoryview) -> torch.Tensor:
    if not entry.size:
        return torch.empty(entry.shape, dtype=dtype_of(entry), device="cpu")
    return torch.frombuffer(data, dtype=dtype_of(entry)).view(entry.shape)


def as_storage(as_bytes: torch.Tensor, dtype: torch.dtype) -> torch.TypedStorage:
    """torch unpickles tensors from a `TypedStorage`, but warns unless it is marked `_internal`."""
    return torch.TypedStorage(wrap_storage=as_bytes.untyped_storage(), dtype=dtype, _internal=True)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """View a contiguous tensor in host memory. The caller must keep the tensor alive."""
    return memory_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def memory_at(address: int, size: int) -> memoryview:
    """View host memory without owning it."""
    array = (ctypes.c_ubyte * size).from_address(address) if size else bytearray()
    return memoryview(array).cast("B")
