"""Pure: strikes against a node that has computed a wrong result once, and its removal."""

from rendezvous.core.gang import Decision, Gang, exclude_for
from rendezvous.core.ranking import rank
from rendezvous.records.faults import Stop
from rendezvous.records.job import Job
from rendezvous.util.text import duration

EXPIRES_AFTER = 24 * 3600.0


def add(job: Job, node: str) -> tuple[Job, str]:
    """Return the job with a strike against the node, and a sentence that says so."""
    now = job.account.until if job.account else 0.0  # when the present round began, or later
    nodes = {
        name: past.replace(struck_at=None)
        if past.struck_at is not None and now - past.struck_at > EXPIRES_AFTER
        else past
        for name, past in job.nodes.items()
    }
    past = nodes.get(node, job.history(node))
    is_second = past.has_struck_out or past.struck_at is not None
    nodes[node] = past.replace(struck_at=now, has_struck_out=is_second)
    sentence = f"{node} gets a strike, which expires in {duration(EXPIRES_AFTER)}."
    if is_second:
        sentence = f"{node} gets its second strike, and is excluded once a spare is ready."
    return job.with_histories(nodes), sentence


def enforce(gang: Gang) -> Decision | None:
    """Exclude a node with two strikes, as soon as the job need not wait for a replacement."""
    job = gang.job
    struck = {node for node, past in job.nodes.items() if past.has_struck_out}
    if job.phase != "running" or job.bad_steps.trial or any(map(gang.has_finished, gang.seats)):
        return None
    for node in sorted(struck - gang.excluded.keys()):
        needed = [seat.task for seat in gang.seats.values() if seat.node == node]
        spares = [
            member.task
            for member in gang.members.values()
            if member.node not in struck and gang.is_idle(member) and not rank(gang, member).is_out
        ]
        if all(spares.count(task) >= needed.count(task) for task in needed):
            why = "two steps went wrong on it, and were clean when they were repeated"
            return take_out(gang, node, why)
    return None


def take_out(gang: Gang, node: str, why: str) -> Decision:
    """Exclude a node that computes wrong results. If it is training, stop the round."""
    decision, job = exclude_for(gang, {node: why}, hardware={node}), gang.job
    seat = next((seat for seat in gang.seats.values() if seat.node == node), None)
    if seat is None:
        return decision
    error = f"{node} computes wrong results"
    cause = seat.fault("hardware").replace(stop_reason="bad_step", error=error)
    if job.phase != "running":
        # The node may have ruined another step before this verdict came. That restart is free too.
        is_for_a_step = job.cause and job.cause.stop_reason == "bad_step"
        return decision.then(Decision(job.replace(cause=cause))) if is_for_a_step else decision
    reason = f"stopping round {job.round}: {cause}."
    job = job.replace(phase="restarting", stop=Stop(planned=True), cause=cause, reason=reason)
    return decision.then(Decision(job))
