"""Pure: what the arbiter does next. No I/O and no clock; time is passed in.

    waiting --all seats filled--> running --a fault--> restarting --all stopped--> waiting

Any of the three can end in `succeeded` or `failed`. Each decision stands alone, so a new arbiter
needs only what is in the store.
"""

from collections import Counter
from dataclasses import replace

from rendezvous.blame import cause_among, faults_of, has_culprit
from rendezvous.gang import Ages, Decision, Gang, Judge, Limits, Move, Wait
from rendezvous.records import Endpoint, Event, Exclusion, Fault, Job, Stop
from rendezvous.seating import Shortage, arrange
from rendezvous.text import abridged, counted, duration

# While only victims have reported, the stop waits this long for the culprit to die by itself.
CULPRIT_WAIT = 2.0
MAX_SUSPECTS = 16
# These two keep a decision within one transaction.
MAX_MOVES = 56
MAX_EXCLUSIONS = 32

_SETTLING = "waiting for absent agents to register again, in case etcd was out of reach"


def decide(gang: Gang, ages: Ages, judge: Judge) -> Decision | Wait:
    job = gang.job
    if job.verdict:
        return Wait()
    excluding = _exclude(gang, {m.node: m.unfit for m in gang.members.values() if m.unfit})
    if excluding.exclusions:
        return excluding
    if job.phase == "waiting":
        return _fill_seats(gang, ages, judge.limits)
    if _has_succeeded(gang, judge.limits):
        reason = (
            f"the job succeeded in round {job.round}, after {counted(job.restarts, 'restart')}."
        )
        return _announce(job.but(phase="succeeded", reason=reason, cause=None, rule=None))
    if job.phase == "running":
        return _order_stop(gang, ages)
    return _await_stop(gang, ages, judge)


def _has_succeeded(gang: Gang, limits: Limits) -> bool:
    if all(gang.has_finished(agent) for agent in gang.seats):
        return len(gang.seats) == gang.job.terms.size
    if not limits.rank0_is_enough or gang.job.phase != "running":
        return False
    # Rank 0 may have left early because a peer had failed or was told to stop, so it must be first.
    for agent in filter(gang.seats.__contains__, gang.reports):
        report = gang.report(agent)
        if report and report.rank0_finished:
            return True
        if gang.is_leaving(agent) or (report and report.fault and not report.fault.victim):
            break
    return False


def _order_stop(gang: Gang, ages: Ages) -> Decision | Wait:
    """While the round runs: stop it at its first fault."""
    absent = [seat for seat in gang.seats.values() if seat.agent not in gang.members]
    lost = [
        seat
        for seat in absent
        if seat.agent in gang.evicted or (gang.has_vanished(seat) and not ages.settling)
    ]
    cause = cause_among(faults_of(gang, lost))
    if cause is None:
        if ages.settling and any(map(gang.has_vanished, absent)):
            return Wait(_SETTLING, ages.settling)
        return Wait()
    if (cause.victim or cause.widespread) and ages.first_fault < CULPRIT_WAIT:
        return Wait("waiting for the culprit to show itself", CULPRIT_WAIT - ages.first_fault)

    stop = Stop(signal=cause.signal or 15, planned=True) if cause.kind == "preempted" else Stop()
    reason = f"stopping round {gang.job.round}: {cause}."
    return Decision(gang.job.but(phase="restarting", stop=stop, cause=cause, reason=reason))


def _await_stop(gang: Gang, ages: Ages, judge: Judge) -> Decision | Wait:
    """While the workers are being stopped: wait until every agent that is there says they are."""
    job, seats = gang.job, gang.seats.values()
    stopping = [
        seat
        for seat in seats
        if seat.agent in gang.members and gang.members[seat.agent].ready_for <= job.round
    ]
    if stopping and (seconds := max(judge.limits.stop - ages.phase, ages.settling)) > 0:
        return Wait(
            f"waiting for the workers on {abridged([seat.node for seat in stopping])} to stop",
            seconds,
        )
    vanished = [seat for seat in seats if gang.has_vanished(seat)]
    if vanished and ages.settling:
        return Wait(_SETTLING, ages.settling)

    evicted = [s for s in seats if s.agent in gang.evicted and s.agent not in gang.members]
    faults = faults_of(gang, [*evicted, *vanished, *stopping])
    if job.cause and (job.cause.kind == "node_lost" or not faults):
        faults.insert(0, job.cause)  # Its agent may be back, but the round ended because of it.
    return _end_round(gang, faults, ages, judge)


def _end_round(gang: Gang, faults: list[Fault], ages: Ages, judge: Judge) -> Decision:
    """Once every worker is gone: pick the cause, ask the policy, and go on or give up."""
    job = gang.job
    cause = cause_among(faults)
    assert cause, "a round is only ever stopped for a cause"
    condemned = [cause, *(fault for fault in faults if fault.kind == "hardware")]
    excluding = _exclude(gang, {f.node: str(f) for f in reversed(condemned) if judge.excludes(f)})
    if len(excluding.exclusions) == MAX_EXCLUSIONS:
        return excluding  # There may be more.

    witnesses = (m for m in gang.members.values() if m.ready_for == job.live_round)
    ruling = judge.rule(cause, job.tally, max((m.last_round_lasted for m in witnesses), default=0))
    ended = f"round {job.round} ended: {cause}. {ruling.sentence}"
    job = job.but(cause=cause, rule=ruling.rule, tally=ruling.tally, ruling=ended, master=None)
    if not ruling.restart:
        return excluding.then(
            _announce(job.but(phase="failed", reason=f"the job failed: {ended}."))
        )

    event = Event(
        type="restarting", round=job.round, message=f"{ended}.", cause=cause, rule=ruling.rule
    )
    job = job.but(
        phase="waiting",
        round=job.round + 1,
        reason=event.message,
        pause=ruling.pause,
        suspects=_suspects(job, cause),
    )
    restart = Decision(job, events=(event,))
    if excluding.exclusions:
        return excluding.then(restart)
    # Go straight on to the seats: with luck, the same write starts the next round.
    seating = _fill_seats(replace(gang, job=job), Ages(downtime=ages.downtime), judge.limits)
    return restart if isinstance(seating, Wait) else restart.then(seating)


def _fill_seats(gang: Gang, ages: Ages, limits: Limits) -> Decision | Wait:
    """While no workers run: start the round as soon as every seat has a ready agent."""
    job = gang.job
    if ages.phase < job.pause:
        return Wait(f"backing off for {duration(job.pause)}", job.pause - ages.phase)
    arrangement = arrange(gang, ages, limits)
    if isinstance(arrangement, Shortage):
        return _wait_for_agents(job, arrangement, ages, limits)
    if len(arrangement) > MAX_MOVES:
        return Decision(job, moves=tuple(arrangement[:MAX_MOVES]))
    return _start_round(gang, arrangement, ages)


def _wait_for_agents(job: Job, short: Shortage, ages: Ages, limits: Limits) -> Decision | Wait:
    wait = short.wait
    if not short.lacks_agents:
        return wait
    left = max(limits.join + job.pause - ages.phase, ages.settling)
    if left <= 0:
        before = f" Before that, {job.ruling}." if job.ruling else ""
        reason = (
            f"the job failed: {wait.reason} after {duration(limits.join)}. Start at least "
            f"{counted(job.terms.size, 'agent')} with the same --rdzv-id and --rdzv-endpoint, "
            f"or allow more time.{before}"
        )
        return _announce(job.but(phase="failed", reason=reason))
    if job.restarts and not job.short_of_agents:
        reason = f"round {job.round} waits for an agent: {wait.reason}."
        return _announce(job.but(reason=reason, short_of_agents=True))
    return Wait(wait.reason, min(wait.seconds, left))


def _start_round(gang: Gang, moves: list[Move], ages: Ages) -> Decision:
    job = gang.job
    seats = {seat.number: seat for seat in (*gang.seats.values(), *(m.seat for m in moves))}
    host = gang.members[seats[0].agent]
    if job.restarts:
        changes = abridged([_describe(move) for move in moves]) or "every seat stays"
        reason = f"{job.ruling}: {changes}."
    else:
        reason = f"all {counted(job.terms.size, 'seat')} filled."
    time_lost = round(ages.downtime, 3) if job.restarts else 0.0
    job = job.but(
        phase="running",
        reason=reason,
        master=Endpoint(address=host.address, port=host.store_port),
        short_of_agents=False,
        tasks=tuple(dict.fromkeys(seat.task for seat in seats.values())),
        role_sizes=dict(Counter(seat.task.role for seat in seats.values())),
        time_lost=job.time_lost + time_lost,
    )
    event = Event(type="started", round=job.round, message=reason, time_lost=time_lost)
    return Decision(job, moves=tuple(moves), events=(event,))


def _describe(move: Move) -> str:
    if move.former and move.former.node == move.seat.node:
        return f"seat {move.seat.number} goes to another agent on {move.seat.node}"
    return f"seat {move.seat.number} moves to {move.seat.node}"


def _suspects(job: Job, cause: Fault) -> tuple[str, ...]:
    if not has_culprit(cause):
        return job.suspects
    others = (node for node in job.suspects if node != cause.node)
    return (*others, cause.node)[-MAX_SUSPECTS:]


def _exclude(gang: Gang, reasons: dict[str, str]) -> Decision:
    new = [Exclusion(node=n, reason=why) for n, why in reasons.items() if n not in gang.excluded]
    new = new[:MAX_EXCLUSIONS]
    events = (
        Event(
            type="excluded",
            round=gang.job.round,
            message=f"node {exclusion.node} is excluded: {exclusion.reason}.",
            node=exclusion.node,
        )
        for exclusion in new
    )
    return Decision(gang.job, exclusions=tuple(new), events=tuple(events))


def _announce(job: Job) -> Decision:
    """Write `job`, with an event that is named after its phase."""
    event = Event.model_validate({"type": job.phase, "round": job.round, "message": job.reason})
    return Decision(job, events=(event.but(cause=job.cause, rule=job.rule),))
