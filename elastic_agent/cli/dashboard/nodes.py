"""Pure: what the page says of each node that a run has had."""

from elastic_agent.client.views import Json, View
from rendezvous.core import node_records


def nodes_json(view: View, now: float) -> Json:
    """The nodes that are `present`, each `absent` node's latest state, and all `departures`."""
    job, gang, silent = view.job, view.gang, view.silent
    ended = job.account.until if job.account else max((e.time for e in view.events), default=now)
    had_agents_at_end = job.verdict and not (job.account and job.account.down_since)
    # After the verdict the agents leave one by one, and no arbiter records that.
    present = set() if job.verdict else {m.node for m in view.answering_gang.members.values()}
    records = (r for r in gang.nodes.values() if r.run == job.run and r.last_seen is not None)
    rows = [_row(r.node, "gone", r.last_seen, r.why_gone) for r in records]
    rows.sort(key=lambda row: row["last_seen"])
    unrecorded = node_records.departures(gang, now, node_lost=0, present=present, challenged=silent)
    unanswered = silent - gang.evicted if had_agents_at_end or view.is_live else set()
    for record in unrecorded.values():
        if record.agent in unanswered:
            rows.append(_row(record.node, "gone", None, "its agent has stopped answering"))
        elif had_agents_at_end:
            rows.append(_row(record.node, "left", ended, "it stayed until the job ended"))
        else:
            rows.append(_row(record.node, "gone", record.last_seen, record.why_gone))
    latest = {row["node"]: row for row in rows if row["node"] not in present}
    return {
        "present": sorted(present),
        "workers_per_seat": job.spec.workers_per_seat,
        "absent": sorted(
            latest.values(), key=lambda row: (-(row["last_seen"] or now), row["node"])
        ),
        "departures": [row for row in reversed(rows) if row["state"] == "gone"],
    }


def _row(node: str, state: str, last_seen: float | None, why: str) -> Json:
    return {"node": node, "state": state, "last_seen": last_seen, "why": why}
