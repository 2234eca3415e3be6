"""Pure: updates each node's `NodeHistory` when a round ends. `ranking` reads the histories."""

from rendezvous.core.blame import blames_node, fingerprint, is_unexplained
from rendezvous.core.gang import Gang
from rendezvous.records.faults import Fault
from rendezvous.records.job import Job
from rendezvous.records.nodes import ExcludedFor, NodeHistory

MAX_SUSPECTS = 16
# Workers that have trained for this many seconds have got past their start.
STARTED = 2.0
# A fault that comes after this much training is taken to be unrelated to the one before.
PROVEN = 600.0


def after_round(gang: Gang, job: Job, cause: Fault, worked: float) -> Job:
    """Return `job` with what the round's cause says about the nodes."""
    passed_over: set[str] = set()
    if is_unexplained(cause):
        job, passed_over = _note_unexplained(job, cause, worked), _always_failing(job)
    elif blames_node(cause):
        is_again = job.suspects[-1:] == (cause.node,) and worked < PROVEN
        before, job = job, _blame(gang, job, cause, worked)
        if cause.stop_reason == "straggler":
            passed_over = no_better_than_a_straggler(before)
        else:
            culprit = job.history(cause.node)
            passed_over = {
                node
                for node, spare in job.nodes.items()
                if _is_worse(spare, culprit, worked, is_again=is_again)
            }
    crashed = crashed_node(cause)
    return job.with_histories(
        {
            node: past.replace(
                crashed_last_round=node == crashed, is_passed_over=node in passed_over
            )
            for node, past in job.nodes.items()
        }
    )


def take_back_blame(job: Job, node: str) -> Job:
    """Undo the blame for one round, which has turned out not to be the node's fault."""
    past = job.history(node)
    past = past.replace(
        times_blamed=max(0, past.times_blamed - 1),
        early_failures=max(0, past.early_failures - 1),
        has_trained=past.has_trained and past.early_failures > 1,
        crashed_last_round=False,
    )
    return job.with_histories(job.nodes | {node: past})


def crashed_node(cause: Fault) -> str:
    """Return the node whose worker crashed or hung, or "" if another cause is more likely."""
    is_nodes = cause.kind in ("crash", "hang") and not (cause.user_code or cause.widespread)
    return cause.node if is_nodes and not is_unexplained(cause) else ""


def no_better_than_a_straggler(job: Job) -> set[str]:
    return _always_failing(job) | {s.node for s in job.stragglers if s.goes_with != "seat"}


def wrongly_excluded(job: Job, cause: Fault) -> str | None:
    """Return the node that was excluded for this error, if the error has come back without it."""
    if not _can_follow_its_seat(cause):
        return None
    for node, past in job.nodes.items():
        if (earlier := past.excluded_for) and node != cause.node:
            has_spread = cause.seat == earlier.seat or not blames_node(cause)
            if has_spread and fingerprint(cause) == earlier.fingerprint:
                return node
    return None


def note_exclusion(job: Job, cause: Fault | None) -> Job:
    """Remember the error for which the cause's node is excluded, in place of any earlier one."""
    nodes = {node: past.replace(excluded_for=None) for node, past in job.nodes.items()}
    if cause and _can_follow_its_seat(cause):
        error = ExcludedFor(seat=cause.seat, fingerprint=fingerprint(cause))
        nodes[cause.node] = job.history(cause.node).replace(excluded_for=error)
    return job.with_histories(nodes)


def _can_follow_its_seat(cause: Fault) -> bool:
    """A worker's error can, unless it is conclusive: two ECC errors are two broken nodes."""
    is_conclusive = cause.kind == "hardware" and not cause.widespread
    return cause.rank is not None and not is_conclusive


def _note_unexplained(job: Job, cause: Fault, worked: float) -> Job:
    """Swaps begin at a node with an error of its own, unless that has just been tried in vain."""
    search = job.search
    is_new_trouble = search.unexplained < job.round - 1 or worked >= PROVEN
    if not search.unexplained or (is_new_trouble and not cause.victim):
        search = search.replace(next_swap=cause.seat)
    return job.replace(search=search.replace(unexplained=job.round))


def _blame(gang: Gang, job: Job, cause: Fault, worked: float) -> Job:
    # A node that has held a seat through this round without failing has broken its series.
    seated = {seat.node for seat in gang.seats.values()}
    nodes = {
        node: past.replace(early_failures=0, has_trained=False) if node in seated else past
        for node, past in job.nodes.items()
    }
    before, seat = job.history(cause.node), gang.seats.get(cause.agent)
    culprit = nodes.pop(cause.node, before).replace(times_blamed=before.times_blamed + 1)
    is_in_series = before.early_failures or (seat is not None and seat.since == job.round)
    if cause.kind in ("crash", "hang") and worked < PROVEN and is_in_series:
        culprit = culprit.replace(
            early_failures=before.early_failures + 1,
            has_trained=before.has_trained or worked >= STARTED,
        )
    nodes[cause.node] = culprit
    for node in job.with_histories(nodes).suspects[:-MAX_SUSPECTS]:
        nodes[node] = nodes[node].replace(times_blamed=0, early_failures=0, has_trained=False)
    return job.with_histories(nodes)


def _always_failing(job: Job) -> set[str]:
    """A single failure after some training is left out, because it may well have been chance."""
    failing = ((node, past) for node, past in job.nodes.items() if past.early_failures)
    return {node for node, past in failing if past.early_failures > 1 or not past.has_trained}


def _is_worse(spare: NodeHistory, culprit: NodeHistory, worked: float, *, is_again: bool) -> bool:
    """Whether a seat is better off on the node that was just blamed than on this spare."""
    if not spare.early_failures:
        return False
    if worked >= STARTED and not spare.has_trained:
        return True
    # A node that is blamed twice running loses its seat, even to a spare that has failed before.
    return not is_again and (not culprit.early_failures or spare.early_failures > 1)
