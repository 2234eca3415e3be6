"""Pure: which nodes are preferred for a seat, and why. Seating and `status` both ask `rank`."""

from collections.abc import Set
from dataclasses import dataclass, field

from rendezvous.core import arguments, job_keys
from rendezvous.core.gang import Gang
from rendezvous.records.agents import AgentRecord
from rendezvous.util.text import counted


@dataclass(frozen=True, order=True)
class Standing:
    """What speaks against an agent's node. The least standing is the best."""

    is_out: bool = False  # the agent gets no seat at all
    has_lost_a_seat: bool = False  # in this restart
    fails_early: bool = False
    suspicion: int = 0  # higher for a node that was blamed more recently
    reason: str = field(default="", compare=False)  # the gravest of these, in words


def rank(gang: Gang, member: AgentRecord, vacated: Set[str] = frozenset()) -> Standing:
    """`vacated` are the nodes whose seats are to be filled."""
    if reason := gang.why_unusable(member) or _why_it_does_not_fit(gang, member):
        return Standing(is_out=True, reason=reason)
    past, suspicion, reason = gang.job.history(member.node), 0, ""
    if past.times_blamed:
        suspicion = gang.job.suspects.index(member.node) + 1
        reason = f"its node was blamed for {counted(past.times_blamed, 'restart')}"
    if any(straggler.goes_with != "seat" for straggler in past.stragglers):
        reason = "its node was a straggler"
    if past.early_failures:
        when = "soon after it got a seat" if past.has_trained else "before any training"
        reason = f"its node has failed in {counted(past.early_failures, 'round')}, {when}"
    if member.node in vacated:
        reason = "a seat's agent on its node has just gone"
    return Standing(False, member.node in vacated, bool(past.early_failures), suspicion, reason)


def _why_it_does_not_fit(gang: Gang, member: AgentRecord) -> str | None:
    if member.agent in gang.seats:
        return None
    if misfit := arguments.misfit(gang.job, member):
        return f"it does not fit the job: {misfit}"
    return "it has another job key" if job_keys.lacks_key(gang.job, member) else None
