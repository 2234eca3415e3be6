"""The scale benchmark has stand-ins for an agent's parts, which must keep up with the agent."""

import asyncio

import pytest

from benchmarks import scale


@pytest.mark.long
def test_the_scale_benchmark_gets_through_each_of_its_faults(etcd):
    seats, *figures = asyncio.run(scale.one_size(etcd, size=20, runs=1))
    assert seats == "20"
    assert [figure.endswith(" s") for figure in figures[:4]] == [True] * 4
