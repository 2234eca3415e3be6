"""Pure: tells of a seat that goes to an agent with other arguments for the script.

Such an agent is not refused, because some jobs give each node arguments of its own.
"""

from dataclasses import replace

from rendezvous.core.gang import Decision, Move
from rendezvous.records import Event
from rendezvous.util.text import abridged


def with_warning(decision: Decision) -> Decision:
    """Add the warning to a decision that moves seats, if it needs one."""
    job, changed = decision.job, [move.seat for move in decision.moves if _changes_arguments(move)]
    if not changed:
        return decision
    seats = abridged([f"seat {seat.number} on {seat.node}" for seat in changed])
    warning = (
        f"from round {job.round} on, the script has OTHER ARGUMENTS than before in {seats}, so the "
        "ranks may no longer train alike. If that is a mistake, start the agent there again with "
        "the arguments of the one that it has replaced."
    )
    event = Event(type="other_arguments", round=job.round, message=warning, node=changed[0].node)
    job = job.replace(other_arguments=warning)
    return replace(decision, job=job, events=(*decision.events, event))


def _changes_arguments(move: Move) -> bool:
    """An agent of an earlier release does not say what its arguments are."""
    before, after = move.former.command if move.former else "", move.seat.command
    return bool(before and after) and before != after
