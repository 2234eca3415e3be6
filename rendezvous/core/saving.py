"""Pure: when the agents save a snapshot while no workers run, and how the job reports the saves.

A round's own saves end with the round. So the arbiter orders a save of the newest whole snapshot:

- before the job fails or stops. The verdict waits for that save.
- as soon as the job has to wait, as for a node. The next round does not wait, and cancels the save.
- when several rounds have ended in the middle of a save. The next round waits for that save.

Each agent gives up on a save that makes no progress, so these waits need no limit here.
"""

from dataclasses import replace
from typing import Literal

from rendezvous.core import rollbacks, snapshots
from rendezvous.core.gang import Decision, Gang, Wait
from rendezvous.core.snapshots import WholeSnapshot, latest_state, saved_step
from rendezvous.records.job import Event, Job
from rendezvous.records.state import JobState, SaveRequest

# After this many rounds have cut a save short, the next round waits for one.
UNFINISHED_SAVES = 3
# A shorter pause between rounds is too short for a save.
LONG_PAUSE = 5.0


def before_verdict(gang: Gang, ending: Decision) -> Decision | Wait:
    """Return `ending`, which fails or stops the job, once no snapshot is left to save."""
    request = gang.job.state.request
    if request and request.is_open:
        return Wait(f"saving step {request.step} before the job ends")
    if unsaved := _unsaved(gang):
        was_tried = request and (request.purpose, request.version) == ("end", unsaved.version)
        if not was_tried:
            return _request(gang, unsaved, "end")
    return conclude(gang, ending)


def conclude(gang: Gang, ending: Decision) -> Decision:
    """Add the steps that were reached and saved to `ending`, and an event if a save is missed."""
    job, state = ending.job, latest_state(gang)
    job = job.replace(
        training={"reached": snapshots.reached(gang) or job.training.reached},
        state=state.replace(stall=""),
    )
    if job.bad_steps.rollback:
        return replace(ending, job=job, events=(*rollbacks.unfinished(job), *ending.events))
    unsaved = _unsaved(gang)
    last = unsaved.step if unsaved else state.snapshot.step if state.snapshot else 0
    # The agents may know of a snapshot that never became whole. That is not a missed save.
    is_intact = snapshots.newest_whole(job, snapshots.holders(gang)) is not None
    if not state.has_folder or last <= saved_step(state) or (is_intact and not unsaved):
        return replace(ending, job=job)
    why = "part of its snapshot was lost with the agents that had it"
    if unsaved:
        why = (state.request and state.request.error) or "no agent has saved it"
    missed = f"step {last} is not saved"  # A saver's error already begins with these words.
    explanation = why if why.startswith(missed) else f"{missed}: {why}"
    message = f"THE LAST SAVE HAS FAILED: {explanation}."
    event = Event(type="save_failed", round=job.round, message=message)
    job = _count_failure(job).replace(state=job.state.replace(missed_save=message))
    return replace(ending, job=job, events=(event, *ending.events))


def outcome_text(job: Job) -> str:
    """Return a sentence on the steps that a failed or stopped job has reached and saved, or ""."""
    reached, saved = max(job.training.reached, saved_step(job.state)), saved_step(job.state)
    if not reached or job.phase not in ("failed", "stopped"):
        return ""
    if saved:
        return f"The job reached step {reached}, and step {saved} is saved."
    why = "" if job.state.has_folder else ", as its State has no checkpoint_dir"
    return f"The job reached step {reached}, and no step is saved{why}."


def while_waiting(gang: Gang) -> Decision | None:
    """Order a save between two rounds, if agents are leaving or may be ended in a long wait."""
    job, request = gang.job, gang.job.state.request
    if job.phase != "waiting" or (request and (request.is_open or request.round == job.round)):
        return None
    if not (is_held_up(job) or any(gang.is_leaving(m.agent) for m in snapshots.holders(gang))):
        return None
    unsaved = _unsaved(gang)
    return _request(gang, unsaved, "wait") if unsaved else None


def is_held_up(job: Job) -> bool:
    """Whether the next round cannot start soon."""
    is_recreating = job.fresh_from == job.round
    obstacle = job.short_of_agents or job.code.changed or job.pause >= LONG_PAUSE or is_recreating
    return job.phase == "waiting" and bool(obstacle)


def after_round(gang: Gang) -> JobState:
    """Return the `JobState` with which the job goes on after the present round."""
    before, state = gang.job.state, latest_state(gang)
    was_cut_short = any(
        m.snapshots.state and m.snapshots.state.has_unfinished_save for m in snapshots.holders(gang)
    )
    has_saved = saved_step(state) > saved_step(before)
    return state.replace(
        unfinished_saves=0 if has_saved else state.unfinished_saves + was_cut_short,
        failed_requests=0 if has_saved else state.failed_requests,
    )


def before_round(gang: Gang) -> Decision | Wait | None:
    """Hold the next round for a save, if the rounds have been too short to complete one."""
    state, request = gang.job.state, gang.job.state.request
    if request and request.is_open:
        why = f"saving step {request.step}, as restarts have kept cutting the saves short"
        return Wait(why) if request.purpose == "overdue" else None
    # A disk that is stalled would otherwise delay every few restarts.
    if state.unfinished_saves < UNFINISHED_SAVES * 4**state.failed_requests:
        return None
    unsaved = _unsaved(gang)
    return _request(gang, unsaved, "overdue") if unsaved else None


def at_round_start(state: JobState) -> JobState:
    """Cancel an open save, because the round's workers are about to overwrite the snapshots."""
    return state.replace(request=state.request and state.request.replace(is_open=False))


def close_request(gang: Gang) -> Decision | None:
    """Record the outcome of the open request, once that is known."""
    job, request = gang.job, gang.job.state.request
    if request is None or not request.is_open:
        return None
    state = latest_state(gang).replace(unfinished_saves=0)
    if saved_step(state) >= request.step:
        state = state.replace(request=request.replace(is_open=False), failed_requests=0)
        message = f"the agents have saved step {request.step}."
        event = Event(type="saved", round=job.round, message=message)
        return Decision(job.replace(state=state, reason=message), events=(event,))
    if not (error := _failure(gang, request)):
        return None
    request = request.replace(is_open=False, error=error)
    job = job.replace(
        state=state.replace(request=request, failed_requests=state.failed_requests + 1)
    )
    if request.purpose == "end":  # `conclude` reports it.
        return Decision(job)
    message = f"the agents could not save step {request.step}: {error}."
    event = Event(type="save_failed", round=job.round, message=message)
    return Decision(_count_failure(job).replace(reason=message), events=(event,))


def _failure(gang: Gang, request: SaveRequest) -> str:
    unsaved = _newest_unsaved(gang)
    if request.host not in gang.members or not unsaved or unsaved.version != request.version:
        return "an agent that the save needs has gone"
    answers = [member.snapshots.save_answer for member in unsaved.holders]
    given = [answer for answer in answers if answer and answer.number == request.number]
    error = next((answer.error for answer in given if answer.error), "")
    return error or ("the save was cut short" if len(given) == len(answers) else "")


def _unsaved(gang: Gang) -> WholeSnapshot | None:
    """While a rollback is due there is none, as a save could push the wanted checkpoint out."""
    return None if gang.job.bad_steps.rollback else _newest_unsaved(gang)


def _newest_unsaved(gang: Gang) -> WholeSnapshot | None:
    able = (
        m
        for m in snapshots.holders(gang)
        if m.snapshots.state and m.snapshots.state.progress.has_folder
    )
    newest = snapshots.newest_whole(gang.job, able)
    return newest if newest and newest.step > saved_step(latest_state(gang)) else None


def _request(
    gang: Gang, snapshot: WholeSnapshot, purpose: Literal["end", "wait", "overdue"]
) -> Decision:
    job = gang.job
    host = min(snapshot.holders, key=lambda member: (not gang.is_usable(member), member.arrival))
    request = SaveRequest(
        number=job.changes.serial,
        round=job.live_round,
        version=snapshot.version,
        step=snapshot.step,
        host=host.agent,
        store=host.endpoint,
        purpose=purpose,
    )
    return Decision(job.replace(state=latest_state(gang).replace(request=request)))


def _count_failure(job: Job) -> Job:
    return job.replace(training={"failed_saves": job.training.failed_saves + 1})
