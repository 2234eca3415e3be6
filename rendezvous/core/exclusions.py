"""Pure: the nodes that a round's faults exclude. A fault that is not a node's own excludes none."""

from typing import NamedTuple

from rendezvous.core import health, link_tests, suspects
from rendezvous.core.blame import cause_among, is_on_most_nodes, may_be_everywhere
from rendezvous.core.gang import Decision, Gang, Policy, exclude_for, readmit
from rendezvous.records.faults import Fault

_IS_THE_SCRIPTS = "This error has followed the seat to another node, so look for it in the script"


class Outcome(NamedTuple):
    cause: Fault
    is_everywhere: bool  # no other node could have done better
    decision: Decision


def of_unfit_nodes(gang: Gang) -> Decision | None:
    """Exclude those whose agents ask for it. `health` deals with the ones that fail a check."""
    unfit = {m.node: m.unfit for m in gang.members.values() if m.unfit and m.failing_since is None}
    excluding = exclude_for(gang, unfit)
    return excluding if excluding.exclusions else None


def after_round(gang: Gang, faults: list[Fault], worked: float, policy: Policy) -> Outcome:
    """Pick the round's cause. It is marked as `widespread` if its node is not to blame for it."""
    job, cause = gang.job, cause_among(faults)
    assert cause, "a round is only ever stopped for a cause"
    if is_on_most_nodes(cause, faults, gang) or _fails_a_check_like_the_rest(gang, cause):
        cause = cause.replace(widespread=True)
    is_alone = may_be_everywhere(cause) and all(m.node == cause.node for m in gang.members.values())
    is_everywhere = is_alone or (cause.widespread and cause.kind == "crash")

    earlier = job.excluded_for if worked < suspects.PROVEN else None
    is_new = cause.node not in gang.excluded
    broken = [fault for fault in faults if fault.kind == "hardware"]
    decision = Decision(job)
    if earlier and is_new and suspects.has_spread(earlier, cause):
        if (exclusion := gang.excluded.get(earlier.node)) and not exclusion.order:
            decision = readmit(gang, earlier.node, "as its error has come back on another node")
        broken = [fault for fault in broken if fault.node != cause.node]
        advice = cause.advice or ("" if is_everywhere else _IS_THE_SCRIPTS)
        kind = "crash" if cause.kind == "hardware" else cause.kind
        cause = cause.replace(kind=kind, widespread=True, advice=advice)
    elif is_new and policy.excludes(cause):
        earlier = suspects.blame_for(cause)

    reasons = {f.node: str(f) for f in reversed([cause, *broken]) if policy.excludes(f)}
    reasons |= {f.node: f.error for f in link_tests.faults(gang) if policy.excludes(f)}
    by_rule = {cause.node} - {fault.node for fault in (*broken, *link_tests.faults(gang))}
    excluding = exclude_for(gang, reasons, by_rule=by_rule)
    remembering = Decision(decision.job.replace(excluded_for=earlier))
    return Outcome(cause, is_everywhere, decision.then(excluding).then(remembering))


def _fails_a_check_like_the_rest(gang: Gang, cause: Fault) -> bool:
    order = gang.job.health_comparison
    if not (order and order.is_everywhere and cause.kind in ("crash", "hang")):
        return False
    return any(member.node == cause.node for member in health.failing_members(gang))
