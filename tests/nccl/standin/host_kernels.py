"""Replaces torch's CUDA kernels with its CPU ones, since a stand-in device's memory is the host's.

torch calls `register` at the end of its import, through an entry point, so that scripts run
unchanged. A kernel waits for its stream. The CPU runs ahead only of copies, collectives, and the
two kernels of a snapshot's checksum.
"""

import contextlib
import ctypes
import sys
import warnings
from functools import partial, reduce

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# These launch no kernel, and neither do views.
NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("_local_scalar_dense", "_efficientzerotensor"),
}
_library = torch.library.Library("aten", "IMPL")


def register():
    native_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    ahead = {"cat.out": _concatenate, "sum.IntList_out": _sum}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = full_name.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in NATIVE and name not in ahead:
                path = name.split(".") if "." in name else [name, "default"]
                operator = reduce(getattr, path, torch.ops.aten)
                if not operator.is_view:
                    _library.impl(operator, partial(_compute, operator), "CUDA")
        _library.impl("copy_", partial(_copy, native_copy), "CUDA", with_keyset=True)
        for name, kernel in ahead.items():
            _library.impl(name, kernel, "CUDA")


def _concatenate(pieces, dim=0, *, out):
    sizes = [piece.numel() for piece in pieces]
    if not (_are_words(out, *pieces, dim=1) and sum(sizes) == len(out)):
        return _compute(torch.ops.aten.cat.out, pieces, dim, out=out)
    for place, piece in zip(out.split(sizes), pieces, strict=True):
        place.copy_(piece)
    return out


def _sum(table, dim, keepdim=False, *, dtype=None, out):
    if not (_are_words(table, dim=2) and _are_words(out, dim=1) and len(out) and dim in ([0], [1])):
        return _compute(torch.ops.aten.sum.IntList_out, table, dim, keepdim, dtype=dtype, out=out)
    stream = torch.cuda.current_stream(table.device).cuda_stream
    arguments = stream, table.data_ptr(), *table.shape, *dim, out.data_ptr()
    ctypes.CDLL(None).cuStandinSum(*map(ctypes.c_size_t, arguments))
    return out


def _are_words(*tensors, dim):
    return all((t.dtype, t.dim(), t.is_contiguous()) == (torch.int32, dim, True) for t in tensors)


def _copy(native, keys, to, source, non_blocking=False):
    is_alike = (to.dtype, to.shape) == (source.dtype, source.shape)
    if is_alike and to.is_contiguous() and source.is_contiguous():
        caller = sys._getframe().f_back  # Autograd's threads have none.
        keeps_the_gil = caller and caller.f_globals.get("__name__") == "torch.storage"
        if to.is_cuda != source.is_cuda and not non_blocking and not keeps_the_gil:
            # The copy would wait for this too, but with the GIL held, as only a storage's does.
            torch.cuda.current_stream((to if to.is_cuda else source).device).synchronize()
        return native.call_boxed(keys, to, source, non_blocking)  # a cudaMemcpyAsync
    return _compute(torch.ops.aten.copy_.default, to, source)


def _compute(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if getattr(leaf, "is_cuda", False)]
    device = tensors[0].device if tensors else kwargs["device"]
    torch.cuda.current_stream(device).synchronize()
    on_host = {id(tensor): _on_host(tensor) for tensor in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda t: on_host.get(id(t), t), (args, kwargs))
    kwargs |= {"device": "cpu"} if "device" in kwargs else {}
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _generator_of(device) if is_random else contextlib.nullcontext():
        results = operator(*args, **kwargs)

    given = {id(on_host[id(tensor)]): tensor for tensor in tensors}

    def on_device(result):
        tensor = given.get(id(result))
        if tensor is not None and tensor.shape == result.shape:
            return tensor  # It was written in place.
        if tensor is None:
            layout = {"dtype": result.dtype, "device": device}
            tensor = torch.empty_strided(result.shape, result.stride(), **layout)
        else:  # an empty `out=`
            tensor.resize_(result.shape)
        _on_host(tensor).copy_(result)
        return tensor

    return tree_map_only(torch.Tensor, on_device, results)


def _on_host(tensor):
    """A CPU tensor in the same memory. An empty one gets its own, so that it can be resized."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    theirs = tensor.untyped_storage()
    ours = torch._C._construct_storage_from_data_pointer(
        theirs.data_ptr(), torch.device("cpu"), theirs.nbytes()
    )
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(ours, *layout)


@contextlib.contextmanager
def _generator_of(device):
    """Draw numbers that follow from the device's generator, and advance that and not the CPU's."""
    generator = torch.cuda.default_generators[device.index]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            hash((generator.initial_seed(), generator.get_offset()))
        )
        yield
    generator.set_offset(generator.get_offset() + 4)
