"""Pure: the nodes that a round's faults exclude. A fault that is not a node's own excludes none."""

from dataclasses import replace
from typing import NamedTuple

from rendezvous.core import health, link_tests, node_history
from rendezvous.core.blame import cause_among, is_on_most_nodes, may_be_everywhere
from rendezvous.core.gang import Decision, Gang, Policy, exclude_for, readmit
from rendezvous.records.faults import Fault

_IS_THE_SCRIPTS = "This error has followed the seat to another node, so look for it in the script"


class Outcome(NamedTuple):
    cause: Fault
    is_everywhere: bool  # no other node could have done better
    decision: Decision


def of_unfit_nodes(gang: Gang) -> Decision | None:
    """Exclude the nodes whose agents ask for it. `health` deals with failed health checks."""
    members = [m for m in gang.members.values() if m.health.failing_since is None]
    excluding = health.exclude_unfit(gang, members)
    return excluding if excluding.exclusions else None


def after_round(gang: Gang, faults: list[Fault], worked: float, policy: Policy) -> Outcome:
    """Pick the round's cause, and mark it as `widespread` if its node is not to blame for it."""
    job, cause = gang.job, cause_among(faults)
    assert cause, "a round is only ever stopped for a cause"
    if is_on_most_nodes(cause, faults, gang) or _fails_a_check_like_the_rest(gang, cause):
        cause = cause.replace(widespread=True)
    is_alone = may_be_everywhere(cause) and all(m.node == cause.node for m in gang.members.values())
    is_everywhere = is_alone or (cause.widespread and cause.kind == "crash")

    if worked >= node_history.PROVEN:
        job = node_history.note_exclusion(job, None)
    is_new = cause.node not in gang.excluded
    broken = [fault for fault in faults if fault.kind == "hardware"]
    decision = Decision(job)
    if is_new and (innocent := node_history.wrongly_excluded(job, cause)):
        if (exclusion := gang.excluded.get(innocent)) and not exclusion.order:
            decision = readmit(gang, innocent, "as its error has come back on another node")
            # Keep the error, so that the next node that it follows the seat to is not excluded.
            past = decision.job.history(innocent).replace(
                excluded_for=job.history(innocent).excluded_for
            )
            decision = replace(decision, job=job.with_histories(job.nodes | {innocent: past}))
        broken = [fault for fault in broken if fault.node != cause.node]
        advice = cause.advice or ("" if is_everywhere else _IS_THE_SCRIPTS)
        kind = "crash" if cause.kind == "hardware" else cause.kind
        cause = cause.replace(kind=kind, widespread=True, advice=advice)
    elif is_new and policy.excludes(cause):
        decision = Decision(node_history.note_exclusion(job, cause))

    bad_links = link_tests.faults(gang)
    reasons = {f.node: str(f) for f in reversed([cause, *broken]) if policy.excludes(f)}
    reasons |= {f.node: f.error for f in bad_links if policy.excludes(f)}
    excluding = exclude_for(gang, reasons, hardware={f.node for f in (*broken, *bad_links)})
    return Outcome(cause, is_everywhere, decision.then(replace(excluding, job=decision.job)))


def _fails_a_check_like_the_rest(gang: Gang, cause: Fault) -> bool:
    order = gang.job.search.health_comparison
    if not (order and order.is_everywhere and cause.kind in ("crash", "hang")):
        return False
    return any(member.node == cause.node for member in health.failing_members(gang))
