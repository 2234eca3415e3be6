"""Pure: which seat keeps which seat's copies."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Site(NamedTuple):
    """Where a seat is, and what its snapshots contain."""

    node: str
    domain: str = ""  # Without one, the node is a failure domain by itself.
    signature: Sequence[str] = ()  # digests of a few tensors


def seats_for_copies(sites: Sequence[Site]) -> list[int]:
    """Return for each of two or more seats its keeper: the seat that keeps its copies.

    Every seat keeps the copies of exactly one other seat. As many copies as possible leave their
    failure domain, and as many as possible leave their node. Within those rules, the keeper is a
    twin if it can be: a seat with the same tensors, which need not be sent.
    """
    seats = range(len(sites))
    domains, nodes = _domains(sites), _numbered(site.node for site in sites)
    twins = _twins(sites)
    keepers = list(seats)
    by_content = defaultdict(list)
    for seat in sorted(seats, key=lambda seat: (domains[seat], nodes[seat])):
        by_content[twins[seat]].append(seat)
    for alike in by_content.values():
        _rotate(keepers, alike, domains)
    for groups in (domains, nodes, seats):
        _move_out(keepers, groups, twins)
    return keepers


def left_in_their_domain(sites: Sequence[Site], keepers: Sequence[int]) -> list[int]:
    """Return the seats that would be lost together with their copies."""
    domains = _domains(sites)
    return [seat for seat, keeper in enumerate(keepers) if domains[seat] == domains[keeper]]


def _numbered(names: Iterable[Hashable]) -> list[int]:
    """Replace each name by its first index, so that a spare with a new name changes no pairing."""
    first: dict[Hashable, int] = {}
    return [first.setdefault(name, index) for index, name in enumerate(names)]


def _domains(sites: Sequence[Site]) -> list[int]:
    """Seats on one node are in one domain, even if their agents disagree about its name."""
    named = {site.node: site.domain for site in sites if site.domain}
    return _numbered(named.get(site.node) or ("node", site.node) for site in sites)


def _twins(sites: Sequence[Site]) -> list[int]:
    """Give twins the same number. A tensor that only one seat has must not hide its twins."""
    owners = Counter(digest for site in sites for digest in site.signature)
    shared = (frozenset(one for one in site.signature if owners[one] > 1) for site in sites)
    return _numbered(digests or seat for seat, digests in enumerate(shared))


def _rotate(keepers: list[int], seats: Sequence[int], groups: Sequence[int]) -> None:
    """Pass the keepers of `seats`, which are sorted by group, on to seats of other groups."""
    largest = max(Counter(groups[seat] for seat in seats).values(), default=0)
    distance = min(largest, len(seats) // 2)
    theirs = [keepers[seat] for seat in seats]
    for seat, keeper in zip(seats, theirs[distance:] + theirs[:distance], strict=True):
        keepers[seat] = keeper


def _move_out(keepers: list[int], groups: Sequence[int], twins: Sequence[int]) -> None:
    """Exchange keepers until as few seats as possible have theirs in their own group.

    If some remain, they are in one group that every copy goes to or comes from. So a later call
    for a finer division into groups cannot make this division's result worse.
    """
    # Seats whose keeper is a twin come last, as they are the last to give it up.
    seats = sorted(range(len(keepers)), key=lambda seat: _has_twin(seat, keepers, twins))
    inside = [seat for seat in seats if groups[seat] == groups[keepers[seat]]]
    if not inside:
        return
    [(largest, size)] = Counter(groups[seat] for seat in inside).most_common(1)
    # These seats have too few others among `inside` to exchange keepers with.
    surplus = [seat for seat in inside if groups[seat] == largest][len(inside) - size :]
    _rotate(keepers, sorted({*inside} - {*surplus}, key=lambda s: (groups[s], s)), groups)
    outside = [seat for seat in seats if largest not in (groups[seat], groups[keepers[seat]])]
    for seat, other in zip(surplus, outside, strict=False):
        keepers[seat], keepers[other] = keepers[other], keepers[seat]


def _has_twin(seat: int, keepers: Sequence[int], twins: Sequence[int]) -> bool:
    return keepers[seat] != seat and twins[keepers[seat]] == twins[seat]
