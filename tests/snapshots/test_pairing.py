"""Which seat keeps which seat's copies."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_agent.runtime.state.pairing import Site, left_in_their_domain, seats_for_copies
from tests.support.seeded import seeded


@st.composite
def gangs(draw):
    domain_of = draw(st.lists(st.sampled_from(["", "A", "B", "C"]), min_size=1, max_size=8))
    seat = st.tuples(st.integers(0, len(domain_of) - 1), st.sampled_from(["", "x", "y", "z"]))
    seats = draw(st.lists(seat, min_size=2, max_size=14))
    return [Site(f"n{node}", domain_of[node], list(shard)) for node, shard in seats]


def staying(groups, keepers):
    return sum(groups[seat] == groups[keeper] for seat, keeper in enumerate(keepers))


def unavoidable(groups):
    return max(0, 2 * max(Counter(groups).values()) - len(groups))


@settings(seeded, max_examples=500)
@given(gangs())
def test_each_seat_keeps_one_copy_and_as_few_as_possible_stay_in_their_domain_or_node(sites):
    keepers = seats_for_copies(sites)
    assert sorted(keepers) == list(range(len(sites)))
    assert staying(range(len(sites)), keepers) == 0
    domains, nodes = [s.domain or s.node for s in sites], [s.node for s in sites]
    assert staying(domains, keepers) == unavoidable(domains)
    assert staying(nodes, keepers) == unavoidable(nodes)
    assert len(left_in_their_domain(sites, keepers)) == unavoidable(domains)


@settings(seeded)
@given(st.integers(2, 5), st.integers(2, 6), st.sampled_from([0, 1, 2, 5]), st.randoms())
def test_every_keeper_is_a_twin_if_the_domains_allow_it(replicas, shards, racks, chance):
    """Each replica of the model is in one rack. With an even split, no copy has to stay."""
    replicas *= racks or 1
    sites = [
        Site(
            f"{replica}-{shard}",
            f"rack{replica % racks}" if racks else "",
            ["on every seat", f"shard {shard}", f"only on {replica}-{shard}"],
        )
        for replica in range(replicas)
        for shard in range(shards)
    ]
    chance.shuffle(sites)
    assert staying([site.signature[1] for site in sites], seats_for_copies(sites)) == len(sites)


def test_another_domain_counts_for_more_than_a_twin():
    sites = [Site("a", "A", "x"), Site("b", "A", "x"), Site("c", "B", "y"), Site("d", "B", "y")]
    assert staying("AABB", seats_for_copies(sites)) == 0


def test_with_nothing_to_go_by_the_next_seat_is_the_keeper():
    assert seats_for_copies([Site(node) for node in "dbca"]) == [1, 2, 3, 0]


def test_seats_on_one_node_are_in_one_domain_even_if_only_one_knows_its_name():
    sites = [Site("a", "A"), Site("b", "B"), Site("a"), Site("c", "B")]
    assert staying("ABAB", seats_for_copies(sites)) == 0
