"""Pure: whether a failed health check is the node's fault, or fails everywhere.

An agent whose check fails gets no seat, and goes on checking. Its node is excluded once the check
has failed there, then passed on other nodes, and then failed there again. In that order, an outage
that all nodes share excludes nobody, whenever it begins or ends.
"""

from rendezvous.core.blame import FEW_NODES, is_everywhere
from rendezvous.core.gang import Decision, Gang, Wait, exclude_for
from rendezvous.records.agents import AgentRecord
from rendezvous.records.job import Event
from rendezvous.records.nodes import HealthComparison
from rendezvous.util.text import abridged

# Where that sequence proves little, a check must keep failing for this long. Nodes come out of a
# shared outage at different moments, and nodes that are training cannot be asked.
KEEPS_FAILING_FOR = 30.0


def compare(gang: Gang) -> Decision | Wait | None:
    """Take the comparison's next step. A `Wait` lasts for one check at most."""
    job, order = gang.job, gang.job.search.health_comparison
    if not (failing := failing_members(gang)):
        return _end(gang, order) if order else None
    if order is None:
        return _ask(gang, HealthComparison(asked=0))

    asked = (m for m in gang.members.values() if gang.is_idle(m) and m.health.checked is not None)
    usable = [member for member in asked if gang.is_usable(member)]
    unanswered = [m.node for m in usable if (m.health.checked or 0) < order.asked]
    unanswered += [m.node for m in failing if (m.health.checked or 0) < last_order(order)]
    if unanswered:
        return Wait(f"waiting for the health check on {abridged(unanswered)}")
    if any((member.health.failing_since or 0) >= order.asked for member in failing):
        return _ask(gang, order)  # The others may have passed before the outage began.

    bad = {member.node for member in failing}
    good = {member.node for member in usable} - bad
    if is_everywhere(len(bad), len(bad | good), more_than=FEW_NODES):
        return None if order.is_everywhere else _announce(gang, order, failing)
    if not good and (order.is_everywhere or _has_been_seen_before(gang, failing)):
        return None
    if not order.passed_elsewhere:
        is_patient = order.is_patient or not good or len(bad) > len(good)
        order = HealthComparison(
            asked=order.asked, passed_elsewhere=job.changes.serial + 1, is_patient=is_patient
        )
        return Decision(job.replace(search={"health_comparison": order}))
    is_patient = order.is_patient or not good
    unfit = [member for member in failing if member.health.keeps_failing or not is_patient]
    return exclude_unfit(gang, unfit) if unfit else None


def exclude_unfit(gang: Gang, members: list[AgentRecord]) -> Decision:
    """Exclude the nodes of those `members` that say that they are unfit."""
    reasons = {m.node: m.health.unfit for m in members if m.health.unfit}
    return exclude_for(gang, reasons, hardware={m.node for m in members if m.health.is_hardware})


def last_order(order: HealthComparison) -> int:
    """The serial of the last order to an agent whose check fails."""
    return max(order.asked, order.passed_elsewhere)


def failing_members(gang: Gang) -> list[AgentRecord]:
    return [
        member
        for member in gang.members.values()
        if member.health.failing_since is not None
        and member.node not in gang.excluded
        and gang.is_idle(member)
    ]


def obstacle(gang: Gang) -> str | None:
    """Say why no round can start, if the reason is a health check that may yet pass."""
    if not (failing := failing_members(gang)):
        return None
    lacks_agents = sum(map(gang.is_usable, gang.members.values())) < gang.job.spec.size
    if lacks_agents or any(member.agent in gang.seats for member in failing):
        return f"waiting for the health check to pass on {_where_and_why(failing)}"
    return None


def _ask(gang: Gang, last: HealthComparison) -> Decision:
    order = last.replace(asked=gang.job.changes.serial + 1, passed_elsewhere=0)
    return Decision(gang.job.replace(search={"health_comparison": order}))


def _announce(gang: Gang, order: HealthComparison, failing: list[AgentRecord]) -> Decision:
    order = HealthComparison(asked=order.asked, is_patient=True, is_everywhere=True)
    reason = (
        f"the health check fails on {_where_and_why(failing)}. It passes on too few other nodes, "
        "so none is excluded, and they are used once it passes."
    )
    event = Event(type="waiting", round=gang.job.round, message=reason)
    return Decision(
        gang.job.replace(search={"health_comparison": order}, reason=reason), events=(event,)
    )


def _end(gang: Gang, order: HealthComparison) -> Decision:
    job = gang.job.replace(search={"health_comparison": None})
    return Decision(
        job.replace(reason="the health check passes again.") if order.is_everywhere else job
    )


def _has_been_seen_before(gang: Gang, failing: list[AgentRecord]) -> bool:
    """Whether a node is already excluded for this. If so, excluding each new spare is futile."""
    return any(exclusion.reason == failing[0].health.unfit for exclusion in gang.excluded.values())


def _where_and_why(failing: list[AgentRecord]) -> str:
    nodes = sorted({member.node for member in failing})
    return f"{abridged(nodes)} ({failing[0].node}: {failing[0].health.unfit})"
