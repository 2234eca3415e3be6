"""Pure: an agent that is killed with its container for lack of memory looks like a lost node.

Only the scheduler can tell the difference, so the arbiter asks it before applying the policy.
"""

from rendezvous.core.blame import SIGKILL, is_everywhere
from rendezvous.core.gang import Gang
from rendezvous.records.agents import Seat
from rendezvous.records.faults import Fault

_ADVICE = "Raise the container's memory limit, or have the script use less"


def due(gang: Gang) -> list[Seat]:
    """The seats whose agents are lost for no known reason, if any has yet to be asked about."""
    job, oom_query = gang.job, gang.oom_query
    if job.phase != "restarting" or job.data_loss.restoring:
        return []
    lost = [
        seat
        for agent, seat in gang.seats.items()
        if not (agent in gang.members or gang.is_leaving(agent) or gang.has_finished(agent))
    ]
    asked = set(oom_query.asked) if oom_query and oom_query.round == job.round else set()
    return [] if all(seat.agent in asked for seat in lost) else lost


def with_findings(gang: Gang, faults: list[Fault]) -> list[Fault]:
    """If any agent ran out of memory, report that in place of all agents lost with it."""
    killed = [seat for seat in gang.seats.values() if seat.agent in gang.out_of_memory]
    if not killed:
        return faults
    seat = min(killed, key=lambda seat: seat.number)
    crash = seat.fault("crash").replace(
        signal=SIGKILL,
        error=gang.out_of_memory[seat.agent],
        advice=_ADVICE,
        widespread=is_everywhere(len(killed), len(gang.seats), more_than=1),
        unnoticed=max((fault.unnoticed for fault in filter(_is_absence, faults)), default=0),
    )
    return [crash, *(fault for fault in faults if not _is_absence(fault))]


def _is_absence(fault: Fault) -> bool:
    """An operator's `mark-dead` is a lost node too, but its reason is known."""
    return fault.kind == "node_lost" and not fault.stop_reason
