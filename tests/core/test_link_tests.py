"""Which end of a link is bad."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rendezvous.core.link_tests import bad_nodes
from tests.support.seeded import seeded


def ring(size, fails):
    pairs = {tuple(sorted((n, (n + step) % size))) for n in range(size) for step in (1, 2)}
    return {(str(a), str(b)): "no" if fails(a, b) else "" for a, b in sorted(pairs) if a != b}


@pytest.mark.parametrize(
    ("size", "fails", "bad"),
    [
        (3, lambda *link: 1 in link, "1"),
        (4, lambda *link: 0 in link or 2 in link, "02"),
        (4, lambda *link: 0 in link and 3 not in link, "0"),  # It still reaches the spare.
        (9, lambda a, b: (a in (3, 4, 5)) != (b in (3, 4, 5)), "345"),  # a rack
        (2, lambda *link: True, ""),
        (9, lambda *link: True, ""),
        (9, lambda *link: link == (1, 2), ""),
        (9, lambda *link: link in ((1, 2), (5, 6)), ""),
        (8, lambda a, b: (a < 4) != (b < 4), ""),  # two halves
        (9, lambda a, b: b > 2, ""),  # Most are cut off.
    ],
)
def test_a_node_is_bad_if_it_fails_with_two_that_reach_the_rest(size, fails, bad):
    assert bad_nodes(ring(size, fails)) == list(bad)


@settings(seeded, max_examples=300)
@given(st.integers(3, 24), st.sets(st.integers(0, 23), max_size=8))
def test_a_healthy_node_is_never_found_bad_and_a_single_bad_one_always(size, cut_off):
    cut_off = {node for node in cut_off if node < size}
    found = set(map(int, bad_nodes(ring(size, lambda *link: not cut_off.isdisjoint(link)))))
    assert found == cut_off if len(cut_off) == 1 else found <= cut_off
