"""Pure: what the page says of each node that a run has had."""

from elastic_agent.client.views import Json, View
from rendezvous.core import node_records


def absent_nodes(view: View, now: float) -> list[Json]:
    """The nodes that have no agent in the run any more, the last to go first."""
    job, gang = view.job, view.gang
    ended = job.account.until if job.account else max((e.time for e in view.events), default=now)
    was_attended = job.verdict and not (job.account and job.account.down_since)
    # After the verdict the agents leave one by one, and no arbiter takes note of that.
    present = set() if job.verdict else {member.node for member in gang.members.values()}
    unrecorded = node_records.departures(gang, now, node_lost=0, present=present)
    nodes = [
        _absent(record.node, "gone", record.last_seen, record.why_gone)
        for record in gang.nodes.values()
        if record.run == job.run and record.last_seen is not None and record.node not in present
    ]
    nodes += [
        _absent(node, "left", ended, "it stayed until the job ended")
        if was_attended
        else _absent(node, "gone", record.last_seen, record.why_gone)
        for node, record in unrecorded.items()
    ]
    return sorted(nodes, key=lambda node: (-node["last_seen"], node["node"]))


def present_nodes(view: View) -> list[str]:
    return sorted({member.node for member in view.gang.members.values() if view.is_live})


def _absent(node: str, state: str, last_seen: float | None, why: str) -> Json:
    return {"node": node, "state": state, "last_seen": last_seen, "why": why}
