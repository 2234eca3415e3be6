"""Pure: a decision as changes to the store."""

from rendezvous.core.account import ledger
from rendezvous.core.gang import Decision, Gang
from rendezvous.keys import Keys
from rendezvous.records.job import WaitReason
from rendezvous.records.nodes import SharedExclusion
from rendezvous.store import Change, Delete, Put

KEPT_EVENTS = 256
KEPT_PROGRESS_RECORDS = KEPT_EVENTS // 2


def changes_for(keys: Keys, gang: Gang, decision: Decision, wall_clock: float) -> list[Change]:
    """Return the changes that store `decision`, which was made on `gang`, and its account of time.

    They always rewrite the wait reason. The arbiter makes its write conditional on that key's
    revision, so that a repeated write fails even if the job's record did not change.
    """
    before, decision = gang.job, ledger.record(gang, decision, wall_clock)
    changes: list[Change] = [Put(keys.wait_reason, WaitReason().encode())]
    seated = {move.seat.agent for move in decision.moves}  # Two agents may swap their seats.
    for move in decision.moves:
        changes.append(Put(keys.seat(move.seat.agent), move.seat.encode()))
        if move.former and move.former.agent not in seated:
            changes.append(Delete(keys.seat(move.former.agent)))
    changes += [Put(keys.exclusion(e.node), e.encode()) for e in decision.exclusions]
    changes += [Delete(keys.exclusion(node)) for node in decision.revivals]
    changes += _shared_changes(keys, gang, decision, wall_clock)
    for name, request in decision.requests.items():
        key = keys.request(name)
        changes.append(Put(key, request.encode()) if request else Delete(key))
    changes += [Put(keys.partners(a), p.encode()) for a, p in decision.partners.items()]
    if before.search.network_test and not decision.job.search.network_test:
        changes.append(Delete(keys.all_partners))
    for number, event in enumerate(decision.events, start=before.changes.events + 1):
        changes.append(
            Put(keys.event(number), event.replace(number=number, time=wall_clock).encode())
        )
        if number > KEPT_EVENTS:
            changes.append(Delete(keys.event(number - KEPT_EVENTS)))
    if decision.job.round > max(before.round, KEPT_PROGRESS_RECORDS):
        changes.append(Delete(keys.round_progress(decision.job.round - KEPT_PROGRESS_RECORDS)))

    counts = decision.job.changes.replace(
        events=before.changes.events + len(decision.events),
        exclusions=before.changes.exclusions + bool(decision.exclusions or decision.revivals),
    )
    job = decision.job.replace(changes=counts)
    moved = tuple(seat.agent for m in decision.moves for seat in (m.seat, m.former) if seat)
    is_listed = moved and not (counts.reseating or job.data_loss.restoring)
    # Every agent watches the job's key, so it is written only if they need to know.
    if job != before or is_listed:
        job = job.replace(changes={"serial": before.changes.serial + 1, "moved": moved})
        changes.append(Put(keys.job, job.encode()))
    return changes


def _shared_changes(keys: Keys, gang: Gang, decision: Decision, wall_clock: float) -> list[Change]:
    found = (
        SharedExclusion(node=one.node, reason=one.reason, job=keys.job_id, time=wall_clock)
        for one in decision.exclusions
        if one.is_shared and one.is_hardware
    )
    revived = (node for node in decision.revivals if gang.excluded[node].is_shared)
    return [
        *(Put(keys.shared_exclusion(one.node), one.encode()) for one in found),
        *(Delete(keys.shared_exclusion(node)) for node in revived),
    ]
