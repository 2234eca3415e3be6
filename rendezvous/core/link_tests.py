"""Pure: tests of the network after a round with no clear culprit, and the nodes that they find bad.

The nodes stand in a ring. Each tests its links to the next node on either side, and to the one
after that, so the cost for an agent is the same at any size. One link that fails says nothing about
which end is bad. The links to the other partners do.
"""

from collections.abc import Mapping, Sequence
from itertools import islice

from rendezvous.core.blame import is_everywhere
from rendezvous.core.gang import MAX_EXCLUSIONS, MAX_PARTNER_LISTS, Decision, Gang, Timers, Wait
from rendezvous.records.agents import AgentRecord
from rendezvous.records.faults import Fault
from rendezvous.records.nodes import Backend, Links, NetworkTest, Partner, Partners
from rendezvous.util.text import abridged, counted

# The most seconds that an agent spends on each test, and the extra time that its answer gets.
TCP_LIMIT = 10.0
COLLECTIVE_LIMIT = 300.0
ANSWER_WAIT = 15.0

_NEIGHBOURS = (-1, 1, -2, 2)

# The problem of each link that both ends have tested, by their nodes. It is empty if there is none.
_Results = Mapping[tuple[str, str], str]


def advance(gang: Gang, timers: Timers) -> Decision | Wait | None:
    """Take the next step of the tests, once all workers are gone. None if there is none left."""
    order = gang.job.search.network_test
    if order is None:
        is_networked = len({seat.node for seat in gang.seats.values()}) > 1
        return _order(gang, timers, _ring(gang), None) if is_networked else None
    if order.is_over:
        return None

    asked = [
        member
        for agent, listed in gang.partners.items()
        if listed.test == order.number
        and (member := gang.members.get(agent))
        and gang.is_usable(member)
    ]
    answers = {m.agent: m.links for m in asked if m.links and m.links.test == order.number}
    limit = COLLECTIVE_LIMIT if order.backend else TCP_LIMIT
    left = order.began + limit + ANSWER_WAIT - timers.phase
    if (silent := [m.node for m in asked if m.agent not in answers]) and left > 0:
        return Wait(f"waiting for {abridged(silent)} to test the network", left)

    results = _results(gang, answers)
    if not order.backend and not any(results.values()) and (again := _collective(gang, timers)):
        return again
    witnesses = {gang.members[a].node for a, links in answers.items() if links.is_only_witness}
    bad = [node for node in bad_nodes(results) if node not in witnesses][:MAX_EXCLUSIONS]
    order = order.replace(is_over=True, bad_nodes={n: _what_is_wrong(n, results) for n in bad})
    return Decision(
        gang.job.replace(search={"network_test": order}, reason=_outcome(order, results))
    )


def faults(gang: Gang) -> list[Fault]:
    """The faults that the test has found, of seats and of spares."""
    order = gang.job.search.network_test
    if order is None:
        return []
    seats = {seat.node: seat for seat in gang.seats.values()}
    found = [Fault(kind="hardware", node=node, error=why) for node, why in order.bad_nodes.items()]
    return [
        fault.replace(agent=seat.agent, seat=seat.number)
        if (seat := seats.get(fault.node))
        else fault
        for fault in found
    ]


def bad_nodes(results: _Results) -> list[str]:
    """Return the nodes that cannot reach two others which do reach the rest."""
    failed = [link for link, problem in results.items() if problem]
    groups = sorted(_connected_groups(results), key=len, reverse=True)
    if not failed:
        return []
    sound, *others = groups
    cut_off = sum(map(len, others))
    if len(sound) < 2 or is_everywhere(cut_off, cut_off + len(sound), more_than=0):
        return []
    if not others:  # Every node reaches some other, so only a node in all the failures stands out.
        return sorted(set(failed[0]).intersection(*failed)) if len(failed) > 1 else []
    group_of = {node: number for number, group in enumerate(others) for node in group}
    unreached: list[set[str]] = [set() for _ in others]
    for link in failed:
        for node, partner in (link, link[::-1]):
            if node in group_of and partner in sound:
                unreached[group_of[node]].add(partner)
    return sorted(
        node
        for group, partners in zip(others, unreached, strict=True)
        if len(partners) > 1 and len(group) < len(sound)
        for node in group
    )


def _connected_groups(results: _Results) -> list[set[str]]:
    reaches: dict[str, list[str]] = {node: [] for link in results for node in link}
    for (one, other), problem in results.items():
        if not problem:
            reaches[one].append(other)
            reaches[other].append(one)
    groups = []
    while reaches:
        group: set[str] = set()
        found = [next(iter(reaches))]
        while found:
            group.add(node := found.pop())
            found += reaches.pop(node, ())
        groups.append(group)
    return groups


def _ring(gang: Gang) -> list[AgentRecord]:
    """One agent of each node, the seats first. Stock torchrun's agent takes no part."""
    seats = sorted(gang.seats.values(), key=lambda seat: seat.number)
    seated = [gang.members[seat.agent] for seat in seats if seat.agent in gang.members]
    by_node: dict[str, AgentRecord] = {}
    # A spare need not be ready yet: it takes the test as soon as it is.
    for member in (*seated, *sorted(gang.members.values(), key=lambda one: one.arrival)):
        if member.tests_links and gang.is_usable(member):
            by_node.setdefault(member.node, member)
    return list(by_node.values())


def _collective(gang: Gang, timers: Timers) -> Decision | None:
    """Order a test with the workers' backend, if one is due and can tell which end is bad."""
    ring = _ring(gang)
    seated = [member for member in ring if member.agent in gang.seats]
    # A seat that is swapped for no reason leaves its neighbour's snapshots without a copy, just
    # when that neighbour may be about to be excluded. So such a job takes this test at once.
    risks_state = len(ring) > len(seated) and any(
        member.snapshots.snapshot_port for member in seated
    )
    backend = next(
        (member.last_round.backend for member in seated if member.last_round.backend), None
    )
    if backend is None or len(ring) < 3 or not (gang.job.search.unexplained or risks_state):
        return None
    # A spare lacks the variables that the script sets, so it serves only as a third partner.
    return _order(gang, timers, ring[: max(3, len(seated))], backend)


def _order(
    gang: Gang, timers: Timers, ring: Sequence[AgentRecord], backend: Backend | None
) -> Decision | None:
    """Write each agent's partners, and then the order, which is what wakes the agents."""
    job = gang.job
    if len(ring) < 2:
        return None
    lists = ((m.agent, _partners(ring, place, job.changes.serial)) for place, m in enumerate(ring))
    unwritten = ((agent, listed) for agent, listed in lists if gang.partners.get(agent) != listed)
    if batch := dict(islice(unwritten, MAX_PARTNER_LISTS)):
        return Decision(job, partners=batch)
    how = "with a small collective" if backend else "over TCP"
    reason = f"round {job.round} has no clear culprit: {len(ring)} nodes test their links {how}."
    order = NetworkTest(number=job.changes.serial, began=round(timers.phase, 3), backend=backend)
    return Decision(job.replace(search={"network_test": order}, reason=reason))


def _partners(ring: Sequence[AgentRecord], place: int, test: int) -> Partners:
    places = dict.fromkeys((place + step) % len(ring) for step in _NEIGHBOURS)
    partners = (
        Partner(agent=m.agent, address=m.address, port=m.peer_port)
        for m in (ring[other] for other in places if other != place)
    )
    return Partners(test=test, partners=tuple(partners))


def _results(gang: Gang, answers: Mapping[str, Links]) -> _Results:
    """Keep the links that both ends have tested. A frozen or lost agent fails its partners too."""
    return {
        (gang.members[agent].node, gang.members[partner].node): problem or theirs.problems[agent]
        for agent, ours in answers.items()
        for partner, problem in ours.problems.items()
        if agent < partner and (theirs := answers.get(partner)) and agent in theirs.problems
    }


def _what_is_wrong(node: str, results: _Results) -> str:
    failed = {link: problem for link, problem in results.items() if problem and node in link}
    if not failed:
        return "it is in a part of the network that is cut off from the rest"
    partners = sorted(other for link in failed for other in link if other != node)
    return f"its links to {abridged(partners)} have failed a test: {next(iter(failed.values()))}"


def _outcome(order: NetworkTest, results: _Results) -> str:
    failed = [f"{one} and {other}" for (one, other), problem in results.items() if problem]
    if order.bad_nodes:
        return f"the network test has found {abridged(list(order.bad_nodes))} at fault."
    if failed:
        return (
            f"the network test cannot tell which node is at fault: {len(failed)} of "
            f"{counted(len(results), 'link')} failed, between {abridged(failed, most=2)} "
            f"({next(filter(None, results.values()))})."
        )
    if not results:
        return "the network test is inconclusive, as no link could be tested."
    return f"the network test has found nothing wrong in {counted(len(results), 'link')}."
