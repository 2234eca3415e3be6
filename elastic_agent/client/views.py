"""Pure: a job's records as the JSON of `status` and `history`. Users' programs read these."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from elastic_agent.reporting.events import cause_json, event_json
from rendezvous.arbiter.roster import Roster
from rendezvous.core import health
from rendezvous.core.blame import blames_node
from rendezvous.core.gang import Gang
from rendezvous.errors import ResilientError
from rendezvous.records import Election, Event, Job, ProviderProblem, Seat, WaitReason
from rendezvous.util.text import abridged

Json = dict[str, Any]


@dataclass(frozen=True)
class View:
    job_id: str
    job: Job
    roster: Roster

    @property
    def gang(self) -> Gang:
        """The gang, without its members if there is no arbiter.

        Killed agents stay registered until their leases end, but live ones would have elected one.
        """
        gang = self.roster.gang(self.job)
        return gang if self.roster.one(Election) else replace(gang, members={})

    @property
    def phase(self) -> str:
        return self.job.phase if self.job.verdict or self.gang.members else "abandoned"

    @property
    def events(self) -> list[Event]:
        kept = (e for e in self.roster.all(Event).values() if e.number <= self.job.events)
        return sorted(kept, key=lambda event: event.number)

    def node_named(self, name: str) -> str:
        """The node that has this name, this address, or an agent with this id."""
        gang = self.gang
        aliases: dict[str, set[str]] = defaultdict(set)
        for agents in (gang.seats, gang.members):
            for one in agents.values():
                aliases[one.node] |= {one.address, one.agent}
        present = {node for node in aliases if name in aliases[node]}
        for exclusion in gang.excluded.values():
            aliases[exclusion.node] |= set(exclusion.aliases)
        for event in self.events:
            if event.node:
                aliases[event.node] |= set(event.aliases)
            if event.cause and event.cause.node:
                aliases[event.cause.node].add(event.cause.agent)
        # An address may have passed from a node that is gone to one that is here.
        found = {name} & aliases.keys() or present or {n for n in aliases if name in aliases[n]}
        if len(found) == 1:
            return found.pop()
        problem = "could mean any of" if found else f"is not a node of job {self.job_id}. It has"
        candidates = abridged(sorted(found or aliases, key=lambda n: (name not in n, n)), most=30)
        raise ResilientError(f"{name!r} {problem}: {candidates or 'none'}. Nothing was changed.")


def status(view: View) -> Json:
    job, gang, roster = view.job, view.gang, view.roster
    election, problem = roster.one(Election), roster.one(ProviderProblem)
    arbiter = gang.members.get(election.agent) if election else None
    spares = (m for m in gang.members.values() if m.agent not in gang.seats and gang.is_usable(m))
    progress = gang.progress
    return {
        "job": view.job_id,
        "run": job.run,
        "phase": view.phase,
        "round": job.round,
        "restarts": job.restarts,
        "budget_used": job.tally.budget_used,
        "size": job.terms.size,
        "reason": job.reason,
        "waiting_for": (roster.one(WaitReason) or WaitReason()).note if arbiter else "",
        "arbiter": arbiter.node if arbiter else None,
        "progress": {
            "stalled": job.quiet,
            "collectives": progress.collectives if progress else None,
            "step": (progress and progress.step) or job.reached or None,
            "time": progress.time if progress else None,
        },
        "failed_saves": job.failed_saves,
        "warnings": job.warnings,
        "provider_problem": problem.problem if problem else None,
        "unreadable": [str(error) for error in roster.unreadable.values()],
        "seats": [
            _seat(gang, seat) for seat in sorted(gang.seats.values(), key=lambda s: s.number)
        ],
        "spares": [
            {"node": spare.node, "address": spare.address, "agent": spare.agent, "warm": spare.warm}
            for spare in sorted(spares, key=lambda member: member.arrival)
        ],
        "excluded": [{"node": e.node, "reason": e.why} for e in gang.excluded.values()],
        "suspects": list(job.suspects),
        "stragglers": [{"node": s.node, "rank": s.rank} for s in job.present_stragglers],
        "unfit": [{"node": m.node, "reason": m.unfit} for m in health.failing_members(gang)],
    }


def _seat(gang: Gang, seat: Seat) -> Json:
    member = gang.members.get(seat.agent)
    return {
        "seat": seat.number,
        "node": seat.node,
        "address": seat.address,
        "agent": seat.agent,
        "warm": bool(member and member.warm),
        "state": _state(gang, seat),
    }


def _state(gang: Gang, seat: Seat) -> str:
    job, report = gang.job, gang.report(seat.agent)
    if gang.has_finished(seat.agent) or job.phase == "succeeded":
        return "finished"
    if seat.node in gang.excluded:
        return "excluded"
    if report and report.fault and not report.fault.victim:
        return "failed"
    if job.verdict:
        return "stopped"
    if seat.agent not in gang.members:
        return "gone"
    if job.phase != "running":
        return "ready" if gang.members[seat.agent].ready_for >= job.live_round else "stopping"
    return "stalled" if report and report.idle and report.has_joined else "running"


def history(view: View, now: float) -> Json:
    """Times are those of the arbiters' wall clocks, and `now` is the reader's."""
    events = view.events
    starts = {event.round: event for event in events if event.type == "started"}
    ends = {
        e.round: e
        for e in reversed(events)
        if e.type in ("restarting", "succeeded", "failed", "stopped")
    }
    if view.phase == "abandoned" or view.job.verdict:
        progress = view.gang.progress
        now = max([progress.time if progress else 0, *(event.time for event in events)])
    rounds = [
        _round(view, start, ends.get(n), starts.get(n + 1), now) for n, start in starts.items()
    ]
    elapsed = now - rounds[0]["started"] if rounds else 0
    lost = sum(entry["time_lost"] or 0 for entry in rounds)
    causes = (end.cause for number, end in ends.items() if end.cause and number in starts)
    faults: dict[str, Counter[str]] = defaultdict(Counter)
    for cause in causes:
        if blames_node(cause):
            faults[cause.node][cause.kind] += 1
    return {
        "job": view.job_id,
        "run": view.job.run,
        "phase": view.phase,
        "elapsed": round(max(0, elapsed), 3),
        "time_lost": round(lost, 3),
        "goodput": round(max(0, 1 - lost / elapsed), 4) if elapsed > 0 else None,
        "rounds": rounds,
        "faults_by_node": {
            node: dict(faults[node]) for node in sorted(faults, key=lambda n: -faults[n].total())
        },
        "events": [event_json(view.job_id, view.job.run, event) for event in events],
    }


def _round(
    view: View, start: Event, end: Event | None, following: Event | None, now: float
) -> Json:
    """A round, with the restart that followed it."""
    phases, time_lost = dict(end.phases) if end else {}, None
    if following:
        progress = view.roster.progress(following.round)
        warm_up = (
            progress.model_dump(include={"start", "first_collective"}, exclude_none=True)
            if progress
            else {}
        )
        phases |= following.phases | warm_up
        time_lost = round((following.time_lost or 0) + sum(warm_up.values()), 3)
    elif end and end.type == "restarting":
        time_lost = round(sum(phases.values()) + max(0, now - end.time), 3)
    return {
        "round": start.round,
        "started": start.time,
        "ended": end.time if end else None,
        "seconds": round(max(0, (end.time if end else now) - start.time), 3),
        "outcome": end.message if end else None,
        "cause": cause_json(end.cause) if end and end.cause else None,
        "rule": end.rule if end else None,
        "phases": phases,
        "time_lost": time_lost,
    }
