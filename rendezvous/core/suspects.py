"""Pure: what is remembered against nodes from round to round, and when it is taken back."""

from rendezvous.core.blame import blames_node, fingerprint, is_unexplained
from rendezvous.core.gang import Gang
from rendezvous.records.faults import Fault
from rendezvous.records.job import Job
from rendezvous.records.nodes import Blame, Failures

MAX_SUSPECTS = 16
# Workers that have trained for this many seconds have got past their start.
STARTED = 2.0
# A fault that comes after this much training is taken to be unrelated to the one before.
PROVEN = 600.0


def after_round(gang: Gang, job: Job, cause: Fault, worked: float) -> Job:
    """Return `job` with what the round's cause says about the nodes."""
    if is_unexplained(cause):
        # A node with an error of its own is tried first, unless that has just been done in vain.
        is_new_trouble = job.unexplained < job.round - 1 or worked >= PROVEN
        begins_here = not job.unexplained or (is_new_trouble and not cause.victim)
        return job.replace(
            unexplained=job.round,
            next_swap=cause.seat if begins_here else job.next_swap,
            passed_over=_always_failing(job),
        )
    if not blames_node(cause):
        return job
    failing = _failing(gang, job, cause, worked)
    if cause.slow:
        passed_over = unwanted_nodes(job)
    else:
        is_again = job.suspects[-1:] == (cause.node,) and worked < PROVEN
        passed_over = tuple(
            node
            for node, failures in failing.items()
            if _is_worse(failures, failing.get(cause.node), worked, is_again=is_again)
        )
    others = (node for node in job.suspects if node != cause.node)
    return job.replace(
        suspects=(*others, cause.node)[-MAX_SUSPECTS:], failing=failing, passed_over=passed_over
    )


def unwanted_nodes(job: Job) -> tuple[str, ...]:
    """The nodes that are no better than a straggler's."""
    return (*_always_failing(job), *(s.node for s in job.stragglers if s.goes_with != "seat"))


def blame_for(cause: Fault) -> Blame | None:
    """What to remember of an exclusion. Only a worker's error can follow a seat."""
    if cause.rank is None:
        return None
    return Blame(node=cause.node, seat=cause.seat, fingerprint=fingerprint(cause))


def has_spread(earlier: Blame, cause: Fault) -> bool:
    """Whether the error that a node was excluded for has come back without that node."""
    is_same = cause.rank is not None and fingerprint(cause) == earlier.fingerprint
    is_shared = cause.seat == earlier.seat or not blames_node(cause)
    return is_same and is_shared and cause.node != earlier.node


def _always_failing(job: Job) -> tuple[str, ...]:
    """One fault, after some training, may well have been chance."""
    return tuple(node for node, f in job.failing.items() if f.times > 1 or not f.has_trained)


def _failing(gang: Gang, job: Job, cause: Fault, worked: float) -> dict[str, Failures]:
    seated = {seat.node for seat in gang.seats.values()}
    failing = {node: failures for node, failures in job.failing.items() if node not in seated}
    seat, before = gang.seats.get(cause.agent), job.failing.get(cause.node)
    is_new = seat is not None and seat.since == job.round
    if cause.kind in ("crash", "hang") and worked < PROVEN and (before or is_new):
        before = before or Failures(times=0, has_trained=False)
        failing[cause.node] = Failures(
            times=before.times + 1, has_trained=before.has_trained or worked >= STARTED
        )
    return dict(list(failing.items())[-MAX_SUSPECTS:])


def _is_worse(spare: Failures, own: Failures | None, worked: float, *, is_again: bool) -> bool:
    """Whether a seat is better off on the node that was just blamed than on a failing spare."""
    if worked >= STARTED and not spare.has_trained:
        return True
    # A node that is blamed twice running must go, even if the spare's faults prove to be no chance.
    return not is_again and (own is None or spare.times > 1)
