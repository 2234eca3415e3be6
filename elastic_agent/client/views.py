"""Pure: a job's records, and the JSON of `status`, which users' programs read."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

from elastic_agent.client.hang_limit import hang_limit
from rendezvous.arbiter.roster import Roster
from rendezvous.core import health, saving, seating, snapshots
from rendezvous.core.gang import Gang
from rendezvous.errors import ResilientError
from rendezvous.records.agents import Election, Seat
from rendezvous.records.job import Event, Job, WaitReason
from rendezvous.records.nodes import ProviderProblem
from rendezvous.records.state import TimedStep
from rendezvous.util.text import abridged

Json = dict[str, Any]

LIVE_PHASES = ("waiting", "running", "restarting")


@dataclass(frozen=True)
class View:
    """One job's records, as read at one revision."""

    job_id: str
    job: Job
    roster: Roster
    silent: Set[str] = frozenset()  # agents that seem dead, though their leases may not have ended

    @property
    def gang(self) -> Gang:
        """The gang, without its members if there is no arbiter.

        Killed agents stay registered until their leases end. Live ones would elect an arbiter.
        """
        gang = self.roster.gang(self.job)
        return gang if self.roster.one(Election) else replace(gang, members={})

    @property
    def answering_gang(self) -> Gang:
        """The gang without its `silent` agents. This is for display: no order depends on it."""
        members = {agent: m for agent, m in self.gang.members.items() if agent not in self.silent}
        return replace(self.gang, members=members)

    @property
    def phase(self) -> str:
        if self.job.verdict or self.gang.members:
            return self.job.phase
        # A scheduler may kill the agents before they have completed the stop.
        return "stopped" if self.job.shutdown.allocation_end else "abandoned"

    @property
    def is_live(self) -> bool:
        return self.phase in LIVE_PHASES

    @property
    def events(self) -> list[Event]:
        kept = (e for e in self.roster.all(Event).values() if e.number <= self.job.changes.events)
        return sorted(kept, key=lambda event: event.number)

    def node_named(self, name: str) -> str:
        """Return the node that has this name, this address, or an agent with this id."""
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
    job, gang, roster = view.job, view.answering_gang, view.roster
    election, problem = roster.one(Election), roster.one(ProviderProblem)
    arbiter = gang.members.get(election.agent) if election else None
    spares = [m for m in gang.members.values() if m.agent not in gang.seats and gang.is_usable(m)]
    why_no_seat = seating.why_no_seat(gang, spares)
    progress, budget = gang.progress, job.spec.policy.get("max_restarts", "")
    state = job.state if job.verdict else snapshots.latest_state(gang)
    reported = snapshots.reached(gang)
    # After a verdict the agents leave, and the remaining reports may be behind the job's record.
    step = max(reported, job.training.reached) if job.verdict else reported or job.training.reached
    return {
        "job": view.job_id,
        "run": job.run,
        "version": job.spec.version,
        "phase": view.phase,
        "round": job.round,
        "restarts": job.restarts,
        "budget_used": job.counters.budget_used,
        "budget": int(budget) if budget.isdecimal() else None,
        "size": job.spec.size,
        "reason": _headline(view),
        "waiting_for": (roster.one(WaitReason) or WaitReason()).note if arbiter else "",
        "arbiter": arbiter.node if arbiter else None,
        "progress": {
            "stalled": job.is_stalled,
            "collectives": progress.collectives if progress else None,
            "step": step or None,
            "time": progress.time if progress else None,
        },
        "hang_limit": hang_limit(job, state),
        "snapshot": _timed_step(state.snapshot),
        "checkpoint": _timed_step(state.checkpoint),
        "saved": saving.outcome_text(job),
        "failed_saves": job.training.failed_saves,
        "warnings": job.warnings,
        "provider_problem": problem.problem if problem else None,
        "unreadable": [str(error) for error in roster.unreadable.values()],
        "seats": [
            _seat(gang, seat) for seat in sorted(gang.seats.values(), key=lambda s: s.number)
        ],
        "spares": [
            {
                "node": spare.node,
                "address": spare.address,
                "failure_domain": spare.failure_domain or None,
                "agent": spare.agent,
                "warm": spare.warm,
                "why_no_seat": why_no_seat[spare.agent],
            }
            for spare in sorted(spares, key=lambda member: member.arrival)
        ],
        "excluded": [{"node": e.node, "reason": e.why} for e in gang.excluded.values()],
        "suspects": list(job.suspects),
        "stragglers": [{"node": s.node, "rank": s.rank} for s in job.present_stragglers],
        "unfit": [{"node": m.node, "reason": m.health.unfit} for m in health.failing_members(gang)],
    }


def _headline(view: View) -> str:
    """The last decision, unless it named a straggler that has since caught up."""
    job = view.job
    named = (e.node for e in view.events if e.type == "straggler" and e.message == job.reason)
    if (node := next(named, None)) and all(s.node != node for s in job.present_stragglers):
        return f"the straggler on {node} has caught up."
    return job.reason


def _timed_step(latest: TimedStep | None) -> Json | None:
    return {"step": latest.step, "time": latest.time} if latest and latest.step else None


def _seat(gang: Gang, seat: Seat) -> Json:
    member = gang.members.get(seat.agent)
    return {
        "seat": seat.number,
        "node": seat.node,
        "address": seat.address,
        "failure_domain": seat.failure_domain or None,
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
    is_idle = report and report.idle and report.has_joined
    return "stalled" if is_idle or job.is_stalled else "running"
