"""A restore is at least as faithful as `torch.save` and `torch.load`, for random states."""

import collections
import dataclasses
import io
import types
from typing import NamedTuple

import numpy
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.seeded import seeded
from tests.support.snapshots import through_disk, through_memory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROUTES = st.sampled_from([through_memory, through_memory, through_memory, through_disk])


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Box:
    def __init__(self, value):
        self.value = value


class Tagged(torch.Tensor):
    pass


def with_attribute(tensor):
    tensor = tensor.clone()
    tensor.unit = "metres"
    return tensor


def as_float(tensor):
    return tensor.real.float() if tensor.is_complex() else tensor.float()


DTYPES = [
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn),
    *(torch.complex64, torch.int64, torch.int8, torch.uint16, torch.bool),
]
# Each makes a tensor from one of the shape (2, 3, 4, 2), often as a view of that.
FORMS = {
    "itself": lambda t: t,
    "copy": torch.clone,
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "permuted": lambda t: t.permute(3, 1, 0, 2),
    "slice": lambda t: t[1, :, ::2],
    "scalar": lambda t: t[1, 2, 3, 1],
    "empty": lambda t: t[:0],
    "expanded": lambda t: t[:1, 0].expand(5, 4, 2),
    "overlapping": lambda t: t.flatten().unfold(0, 4, 2),
    "bytes": lambda t: t.view(torch.uint8),
    "conjugate": torch.conj,
    "parameter": lambda t: nn.Parameter(t, requires_grad=t.is_floating_point()),
    "frozen": lambda t: nn.Parameter(t, requires_grad=False),
    "leaf": lambda t: as_float(t).clone().requires_grad_(),
    "attribute": with_attribute,
    "subclass": lambda t: t[1].as_subclass(Tagged),
    "sparse": lambda t: as_float(t).to_sparse(),
    "compressed": lambda t: as_float(t)[0, 0].to_sparse_csr(),
    "quantized": lambda t: torch.quantize_per_tensor(as_float(t), 0.5, 0, torch.qint8),
    "meta": lambda t: t.to("meta"),
    "array": lambda t: as_float(t).numpy().copy(),
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: {f"a.{index}": item for index, item in enumerate(items)},
    "numbered": lambda items: collections.OrderedDict(enumerate(items)),
    "default": lambda items: collections.defaultdict(list, enumerate(items)),
    "deque": lambda items: collections.deque(items, maxlen=5),
    "pair": lambda items: Pair(items, items),
    "box": Box,
    "slotted": Slotted,
    "namespace": lambda items: types.SimpleNamespace(items=items),
}
PLANS = st.recursive(
    st.tuples(st.sampled_from(list(FORMS)), st.integers(0, 1)) | st.integers(0, 9),
    lambda plans: st.tuples(st.sampled_from(list(CONTAINERS)), st.lists(plans, max_size=3)),
    max_leaves=8,
)


def made(plan, bases):
    if isinstance(plan, int):
        return plan
    kind, content = plan
    if kind in FORMS:
        return FORMS[kind](bases[content])
    return CONTAINERS[kind]([made(part, bases) for part in content])


def parts_of(value):
    """Yield it, and everything in it."""
    yield value
    match value:
        case dict():
            inside = value.values()
        case list() | tuple() | collections.deque():
            inside = value
        case Box() | Slotted():
            inside = [value.value]
        case types.SimpleNamespace():
            inside = [value.items]
        case _:
            inside = []
    for part in inside:
        yield from parts_of(part)


def facts(value):
    """All that a script can tell about it, with which parts are one, or share their memory."""
    found, objects, storages = [], {}, {}
    for part in parts_of(value):
        fact = {"type": type(part)}
        if not isinstance(part, int | tuple):
            fact["object"] = objects.setdefault(id(part), len(objects))
        if isinstance(part, dict):
            fact["keys"] = list(part)
        elif isinstance(part, int | numpy.ndarray):
            fact["values"] = repr(part)
        elif isinstance(part, torch.Tensor):
            fact |= {"kind": (part.dtype, part.shape, part.layout, part.device), **vars(part)}
            fact |= {"requires_grad": part.requires_grad, "conj": part.is_conj()}
            if not part.is_meta:
                dense = part.dequantize() if part.is_quantized else part.detach().to_dense()
                fact["values"] = repr(dense.resolve_conj().tolist())
            if part.layout == torch.strided and part.numel() and not part.is_meta:
                address = part.untyped_storage().data_ptr()
                fact["storage"] = storages.setdefault(address, len(storages))
                fact["strides"] = part.stride(), part.storage_offset()
        found.append(fact)
    return found


def by_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@settings(seeded, max_examples=250)
@given(
    route=ROUTES,
    plans=st.lists(PLANS, min_size=1, max_size=4),
    dtypes=st.lists(st.sampled_from(DTYPES), min_size=2, max_size=2),
    is_there_at_the_start=st.booleans(),
)
def test_nested_containers_of_any_tensors(route, plans, dtypes, is_there_at_the_start):
    starts = []

    def fill(progress):
        bases = [(torch.rand(2, 3, 4, 2) * 3 - 1).clamp(min=0).to(dtype) for dtype in dtypes]
        progress.update({f"part{n}": made(plan, bases) for n, plan in enumerate(plans)})

    def build():
        torch.manual_seed(len(starts))  # so that each start has other values
        progress = {}
        if is_there_at_the_start:
            fill(progress)
        starts.append(list(parts_of(progress)))
        return {"progress": progress}

    old, new = route(build, lambda progress: is_there_at_the_start or fill(progress))
    assert facts(new) == facts(old)
    if "bytes" not in repr(plans):  # torch.save refuses two types in one storage.
        assert facts(new) == facts(by_torch(old))
    if is_there_at_the_start:
        for before, after in zip(starts[1], parts_of(new["progress"]), strict=True):
            assert after is before or isinstance(before, int | tuple)


class Net(nn.Module):
    def __init__(self, layers, is_tied):
        super().__init__()
        make = {
            "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
            "pointwise": lambda: nn.Conv2d(4, 4, 1),
            "linear": lambda: nn.Linear(4, 4),
            "norm": lambda: nn.BatchNorm2d(4),
            "dropout": lambda: nn.Dropout(0.2),
            "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "frozen": lambda: nn.Linear(4, 4).requires_grad_(False),
        }
        self.layers = nn.Sequential(*(make[name]() for name in layers))
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.turned = nn.Parameter(torch.rand(4, 4).T)
        if is_tied:
            self.last.weight = self.first.weight

    def forward(self, batch):
        return self.last(self.layers(self.first(batch))) @ self.turned


class MasterWeights(torch.optim.Optimizer):
    """Its state has types of its own, which `load_state_dict` casts to the parameters'."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[parameter]
            state["count"] = state.get("count", torch.tensor(1000)) + 1
            master = state.setdefault("master", parameter.double().clone())
            master -= self.param_groups[0]["lr"] * parameter.grad * (state["count"] % 3)
            parameter.copy_(master)


OPTIMIZERS = [
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.AdamW, {"foreach": True, "amsgrad": True}),
    (torch.optim.Adagrad, {"fused": True}),
    (torch.optim.NAdam, {}),
    (torch.optim.ASGD, {}),
    (torch.optim.RMSprop, {"centered": True}),
    (torch.optim.Adafactor, {}),
    (MasterWeights, {}),
]


@settings(seeded, max_examples=60)
@given(
    route=ROUTES,
    layers=st.lists(
        st.sampled_from(
            ["conv", "pointwise", "linear", "norm", "dropout", "weight norm", "frozen"]
        ),
        max_size=4,
    ),
    is_tied=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    optimizer=st.sampled_from(OPTIMIZERS),
)
def test_training_goes_on_bit_for_bit(route, layers, is_tied, dtype, layout, optimizer):
    kind, options = optimizer
    # On a CPU that kernel leaves its momentum uninitialized.
    assume((kind, "fused" in options, dtype) != (torch.optim.SGD, True, torch.bfloat16))

    def build():
        net = Net(layers, is_tied).to(dtype=dtype, memory_format=layout)
        scalars = {"scales": [nn.Parameter(torch.ones((), dtype=dtype))]}
        optimizer = kind([*net.parameters(), *scalars["scales"]], lr=0.01, **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return {"net": net, "optimizer": optimizer, "schedule": schedule, "scalars": scalars}

    def train(net, optimizer, schedule, scalars):
        for _ in range(2):
            optimizer.zero_grad()
            (net(torch.rand(2, 4, 4, 4, dtype=dtype)) * scalars["scales"][0]).sum().backward()
            optimizer.step()
            schedule.step()

    def state_facts(net, optimizer, schedule, scalars):
        states = [net.state_dict(), optimizer.state_dict()["state"], scalars]
        return facts(states), schedule.state_dict()

    torch.manual_seed(0)
    old, new = route(build, train)
    assert state_facts(**new) == state_facts(**old)
    assert facts(new["optimizer"].state_dict()["state"]) == facts(
        by_torch(old["optimizer"].state_dict()["state"])
    )
    for objects in (old, new):
        torch.manual_seed(1)
        train(**objects)
    assert state_facts(**new) == state_facts(**old)
