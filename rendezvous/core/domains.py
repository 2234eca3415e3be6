"""Pure: a spare comes from the lost seat's failure domain, if nothing else speaks against it.

The gang then keeps its place in the network, and its spread over the domains.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from rendezvous.records.agents import AgentRecord, Seat


def nearest_first(
    spares: Sequence[AgentRecord], seats: Iterable[Seat], merits: Mapping[str, object]
) -> list[AgentRecord]:
    """Among spares of equal merit, move one to the front for each of the `seats` in its domain.

    `merits` is keyed by agent, and `spares` must be sorted by it.
    """
    wanted = Counter((seat.task, seat.failure_domain) for seat in seats if seat.failure_domain)
    ordered: list[AgentRecord] = []
    for _, equals in groupby(spares, key=lambda spare: merits[spare.agent]):
        others = []
        for spare in equals:
            if wanted[spare.task, spare.failure_domain]:
                wanted[spare.task, spare.failure_domain] -= 1
                ordered.append(spare)
            else:
                others.append(spare)
        ordered += others
    return ordered
