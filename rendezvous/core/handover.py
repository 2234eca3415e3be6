"""Pure: when an agent that has snapshots may leave the job.

The snapshots go with the agent. So an agent that is excluded, signalled or to be re-created first
asks to leave, and goes on serving them until the arbiter releases it.
"""

from rendezvous.core import saving, snapshots
from rendezvous.core.gang import Decision, Gang, Limits
from rendezvous.core.snapshots import latest_state, saved_step
from rendezvous.records.agents import AgentRecord
from rendezvous.records.job import Job


def is_released(job: Job, member: AgentRecord) -> bool:
    asked = member.snapshots.asked_to_leave
    return bool(job.verdict) or (asked is not None and asked <= job.state.released)


def has_restored(gang: Gang) -> bool:
    """Whether the present round no longer needs any snapshot from before it."""
    progress = gang.progress and gang.progress.state
    return bool(gang.job.phase == "running" and progress and progress.is_restored)


def release(gang: Gang, limits: Limits) -> Decision | None:
    """Release all agents that have asked to leave, if the job loses nothing by that."""
    job = gang.job
    asking = [
        m for m in gang.members.values() if m.snapshots.asked_to_leave and not is_released(job, m)
    ]
    if not asking or _are_needed(gang, asking, limits):
        return None
    return Decision(job.replace(state=latest_state(gang).replace(released=job.changes.serial)))


def _are_needed(gang: Gang, asking: list[AgentRecord], limits: Limits) -> bool:
    job, state = gang.job, latest_state(gang)
    # Count every agent that is on its way out, because its request may not have arrived yet.
    leaving = [member for member in gang.members.values() if not gang.is_usable(member)]
    theirs = (held.step for member in (*asking, *leaving) for held in snapshots.held_by(member))
    is_saved = job.phase != "running" and max(theirs, default=0) <= saved_step(state)
    # A signalled agent has little time, so it leaves as soon as its snapshots are on disk.
    if is_saved and all(gang.is_leaving(member.agent) for member in asking):
        return False
    if not saving.is_held_up(job):
        return not has_restored(gang)
    if state.request and state.request.is_open:
        return True
    # The replacement may come only once its predecessor has gone. So an excluded agent stays only
    # if all state would be lost without it, and if its own exit is not what brings a new agent.
    if state.has_folder or limits.provider_evicts:
        return False
    holders = snapshots.holders(gang)
    staying = [member for member in holders if gang.is_usable(member)]
    able_to_stay = [m for m in holders if m.node in gang.excluded and not gang.is_leaving(m.agent)]
    is_safe = snapshots.newest_whole(job, staying)
    return not is_safe and snapshots.newest_whole(job, [*staying, *able_to_stay]) is not None
