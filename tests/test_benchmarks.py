"""`make bench` is too slow for CI, so these tests check the parts that could break unnoticed."""

import asyncio

import pytest

from benchmarks import scale
from benchmarks.__main__ import PAGE, TABLES
from scripts.manual.markdown import replace_section


@pytest.mark.parametrize("name", TABLES)
def test_the_performance_page_has_a_place_for_each_table(name):
    assert "new figures" in replace_section(PAGE.read_text(), name, "new figures")


@pytest.mark.long
def test_the_scale_benchmark_gets_through_each_of_its_faults(etcd):
    """Its stand-ins for an agent's parts must keep up with the agent."""
    seats, *figures = asyncio.run(scale.one_size(etcd, size=20, runs=1))
    assert seats == "20"
    assert [figure.endswith(" s") for figure in figures[:4]] == [True] * 4
