"""The checks find any bad value in the weights, and never ask torch for a way to write to them."""

import math

import pytest
import torch
from torch import nn

from elastic_agent.runtime.state import generators
from elastic_agent.runtime.state.sampling import sample
from elastic_agent.runtime.state.step_check.replicas import digests_of
from elastic_agent.runtime.state.step_check.weights import Scan, Weights, Worst
from elastic_agent.runtime.state.weight_watch import WeightWatch


@pytest.mark.parametrize(
    ("value", "worst"),
    [(math.nan, Worst.NAN), (math.inf, Worst.INFINITE), (-math.inf, Worst.INFINITE)],
)
def test_a_scan_blames_only_the_tensor_with_the_bad_value(value, worst):
    # They make several batches, and the sums of those in half precision overflow.
    kinds = [(torch.float32, 16000)] * 20 + [(torch.float16, 9), (torch.float32, 20000)] * 2
    tensors = {(n, ""): torch.full((size,), 6e4, dtype=d) for n, (d, size) in enumerate(kinds)}
    for key, tensor in tensors.items():
        tensor[-1] = value
        assert Scan(tensors).result(bool) == dict.fromkeys(tensors, Worst.FINITE) | {key: worst}
        tensor[-1] = 6e4


def test_the_checks_leave_the_copy_on_write_flag_set():
    model = nn.Linear(200, 200)
    parameters, weights = list(model.parameters()), Weights(bool)
    clones = [torch._lazy_clone(parameter.detach()) for parameter in parameters]
    weights.watch({"model": model})
    assert weights.inspect_now() == ""
    assert not WeightWatch({"model": model}).has_changed()
    sample(model.weight, 8).clone()
    digests = digests_of({"group": parameters})
    assert all(map(torch._C._is_cow_tensor, parameters))
    assert digests == digests_of({"group": clones})


def test_the_names_of_the_generators_are_those_of_their_states():
    assert generators.names() == set(generators.get_states())
