"""The checks find any bad value in the weights."""

import math

import pytest
import torch

from elastic_agent.runtime.state import generators
from elastic_agent.runtime.state.step_check.weights import Scan, Worst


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


def test_the_names_of_the_generators_are_those_of_their_states():
    assert generators.names() == set(generators.get_states())
