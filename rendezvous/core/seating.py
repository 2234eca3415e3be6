"""Pure: who gets the empty seats. Survivors keep theirs, except in a bad step's trial."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from rendezvous.core import bad_steps, code, domains, snapshots
from rendezvous.core.blame import blames_node, is_unexplained
from rendezvous.core.gang import MAX_MOVES, Gang, Limits, Move, Timers, Wait
from rendezvous.core.ranking import rank
from rendezvous.records.agents import AgentRecord, Seat
from rendezvous.records.spec import Task
from rendezvous.util.text import abridged, duration

# How long a spare that is there has to say that it is ready, before it is passed over.
SPARE_WAIT = 1.0
# How long a seat of the first round is kept for an agent that may yet ask for it.
ASKER_WAIT = 5.0


@dataclass(frozen=True)
class Shortage:
    """Why the round cannot start, and in how long that changes if no agent comes."""

    wait: Wait
    lacks_agents: bool


def arrange(gang: Gang, timers: Timers, limits: Limits) -> list[Move] | Shortage:
    """Return the moves that fill every seat, lowest seat first. No seat moves unless all can."""
    job = gang.job
    usable = [member for member in gang.members.values() if not rank(gang, member).is_out]
    usable.sort(key=lambda member: member.arrival)
    ready = {m.agent: m for m in usable if m.ready_for == job.round and code.can_run(gang, m)}
    seats = {seat.number: seat for seat in gang.seats.values()}
    empty = [n for n in range(job.spec.size) if n not in seats or seats[n].agent not in ready]
    doubted = _doubted_seats(gang, ready, empty)
    if not empty and not doubted:
        return []

    vacated = {seats[number].node for number in empty if number in seats}
    is_early = timers.phase < limits.reuse_after
    doubtful = _doubtful_nodes(gang, usable, vacated) if is_early else set()
    wanted = set(empty)
    unseated = [member for member in ready.values() if member.agent not in gang.seats]
    # Prefer an agent with the very arguments of a seat's last agent. At the launch, prefer the most
    # common arguments, so that an agent with a stray one is left without a seat.
    lost = [seats[number] for number in empty if number in seats]
    commands = Counter(one.command for one in ([*lost, *doubted] or unseated))
    spares = [member for member in unseated if member.node not in doubtful]
    merits = {
        m.agent: (rank(gang, m, vacated), _seat_preference(m, wanted), -commands[m.command])
        for m in spares
    }
    spares.sort(key=lambda m: (merits[m.agent], not m.warm))
    takers = _match(empty, seats, domains.nearest_first(spares, lost, merits))
    missing = [number for number in empty if number not in takers]
    taken = {member.agent for member in takers.values()}
    if not missing:
        left = [m for m in spares if m.agent not in taken]
        left = [m for m in left if not job.history(m.node).is_passed_over]
        takers |= _swaps(doubted, left, merits)

    filled = f"{job.spec.size - len(missing)} of {job.spec.size} seats filled"
    could_be_better = (
        missing
        or any(seat.number not in takers for seat in doubted)
        or any(member.node in vacated for member in takers.values())
    )
    if (
        could_be_better
        and (seconds := _time_left_to_wait(usable, ready.keys(), timers, limits)) > 0
    ):
        return Shortage(Wait(filled, seconds), lacks_agents=False)
    if missing and (held := sorted({m.node for m in unseated} & doubtful)):
        why = (
            f"{filled}; a seat goes back to {abridged(held)} only if no other node comes "
            f"within {duration(limits.reuse_after)}"
        )
        return Shortage(Wait(why, limits.reuse_after - timers.phase), lacks_agents=True)
    if missing:
        return Shortage(Wait(filled), lacks_agents=True)
    if not takers:
        takers = _exchange_for_trial(gang, ready, seats)
    if not seats and timers.phase < ASKER_WAIT and _mixes_askers_and_others(takers):
        why = (
            f"{filled}; some are briefly reserved for agents that may ask for them with --node-rank"
        )
        return Shortage(Wait(why, ASKER_WAIT - timers.phase), lacks_agents=False)
    return _moves(gang, takers, seats)


def why_no_seat(gang: Gang, spares: Iterable[AgentRecord]) -> dict[str, str]:
    """Say for each of these agents, by its id, why it has no seat."""
    job = gang.job
    lost = [
        seat
        for seat in gang.seats.values()
        if job.phase == "waiting"
        and not (seat.agent in gang.members and gang.is_usable(gang.members[seat.agent]))
    ]
    vacated, wanted_tasks = {seat.node for seat in lost}, {seat.task for seat in lost}

    def why(spare: AgentRecord) -> str:
        if reason := rank(gang, spare, vacated).reason:
            return reason
        if job.phase != "waiting":
            return "every seat is filled"
        if spare.ready_for != job.round or not code.can_run(gang, spare):
            return f"it is not ready for round {job.round}"
        if lost and spare.task not in wanted_tasks:
            return "no empty seat has its script and role"
        return "seats are given out only when the round can start"

    return {spare.agent: why(spare) for spare in spares}


def _doubted_seats(gang: Gang, ready: dict[str, AgentRecord], empty: list[int]) -> list[Seat]:
    """Return the seats whose agents are ready, and which move if a spare is at hand.

    Normally that is the culprit's seat. With no clear culprit, each seat takes its turn, because
    the same gang would fail in the same way.
    """
    job, cause = gang.job, gang.job.cause
    if (number := bad_steps.seat_to_move(gang)) is not None and number not in empty:
        return [seat for seat in gang.seats.values() if seat.number == number]
    if cause and is_unexplained(cause) and not empty:
        turns = sorted(
            gang.seats.values(), key=lambda s: (s.number < job.search.next_swap, s.number)
        )
        return turns[:MAX_MOVES]
    if cause and blames_node(cause) and cause.agent in ready and cause.agent in gang.seats:
        return [gang.seats[cause.agent]]
    return []


def _swaps(
    seats: list[Seat], spares: list[AgentRecord], merits: Mapping[str, object]
) -> dict[int, AgentRecord]:
    takers = {}
    for seat in seats:
        if fitting := [m for m in spares if m.node != seat.node and m.task == seat.task]:
            takers[seat.number] = spare = domains.nearest_first(fitting, [seat], merits)[0]
            spares = [member for member in spares if member is not spare]
    return takers


def _exchange_for_trial(
    gang: Gang, ready: dict[str, AgentRecord], seats: dict[int, Seat]
) -> dict[int, AgentRecord]:
    """With no spare, a suspect's seat gets to another node only if two agents swap their seats."""
    if (number := bad_steps.seat_to_move(gang)) is None:
        return {}
    suspect = seats[number]
    for _, other in sorted(seats.items(), key=lambda item: (item[0] < number, item[0])):
        if other.node != suspect.node and other.task == suspect.task:
            return {number: ready[other.agent], other.number: ready[suspect.agent]}
    return {}


def _doubtful_nodes(gang: Gang, usable: list[AgentRecord], vacated: set[str]) -> set[str]:
    """Return the nodes that lost a seat. A node on which another agent survived is sound."""
    sound = {m.node for m in usable if m.first_round < gang.job.round}
    if not sound or gang.is_suspended:
        return set()  # If the whole gang went, no node is to blame.
    return vacated - sound - {s.node for s in gang.seats.values() if s.agent in gang.out_of_memory}


def _seat_preference(member: AgentRecord, empty: set[int]) -> int:
    if member.asks_for is None:
        return 1
    return 0 if member.asks_for in empty else 2


def _time_left_to_wait(
    usable: list[AgentRecord], ready: Iterable[str], timers: Timers, limits: Limits
) -> float:
    """How much longer to wait for agents that are there, but have not said that they are ready."""
    answered = set(ready)
    waits = (
        SPARE_WAIT + (limits.health_check if member.health.checking else 0)
        for member in usable
        if member.agent not in answered
    )
    return max(waits, default=0) - timers.phase


def _match(
    empty: list[int], seats: dict[int, Seat], spares: list[AgentRecord]
) -> dict[int, AgentRecord]:
    """Fill the `empty` seats with the first `spares` that have the right task."""
    by_task: dict[Task | None, list[int]] = defaultdict(list)
    for number in empty:
        by_task[seats[number].task if number in seats else None].append(number)

    takers: dict[int, AgentRecord] = {}
    for task in sorted(by_task, key=lambda task: task is None):
        taken = {member.agent for member in takers.values()}
        fitting = [m for m in spares if m.agent not in taken and task in (None, m.task)]
        takers |= _place(fitting[: len(by_task[task])], by_task[task], seats)
    return takers


def _place(
    chosen: list[AgentRecord], numbers: list[int], seats: dict[int, Seat]
) -> dict[int, AgentRecord]:
    """Give each agent the first of these seats that is free.

    1. The seat that the agent asks for.
    2. The only seat whose last agent had the same arguments.
    3. A seat that the agent's node had.
    4. A seat whose last agent was in the same failure domain.
    5. The lowest.
    """
    free = set(numbers)
    had = {seats[number].node: number for number in reversed(numbers) if number in seats}
    commands = Counter(seats[number].command for number in numbers if number in seats)
    alike = {seats[n].command: n for n in numbers if n in seats and commands[seats[n].command] == 1}
    wishes = [(m.asks_for, m) for m in chosen]
    wishes += [(alike.get(m.command), m) for m in chosen]
    wishes += [(had.get(m.node), m) for m in chosen]
    unplaced = {member.agent: member for member in chosen}
    placed = {}
    for number, member in wishes:
        if number is not None and number in free and member.agent in unplaced:
            free.remove(number)
            placed[number] = unplaced.pop(member.agent)
    in_domain = defaultdict(list)
    for number in sorted(free & seats.keys(), reverse=True):
        in_domain[seats[number].failure_domain].append(number)
    for member in list(unplaced.values()):
        if member.failure_domain and in_domain[member.failure_domain]:
            free.remove(number := in_domain[member.failure_domain].pop())
            placed[number] = unplaced.pop(member.agent)
    return placed | dict(zip(sorted(free), unplaced.values(), strict=False))


def _mixes_askers_and_others(takers: dict[int, AgentRecord]) -> bool:
    return any(m.asks_for is not None for m in takers.values()) and any(
        m.asks_for != number for number, m in takers.items()
    )


def _moves(gang: Gang, takers: dict[int, AgentRecord], seats: dict[int, Seat]) -> list[Move]:
    sources = snapshots.sources_by_seat(gang)
    taken = {(seat.task.role, seat.role_index) for seat in seats.values()}
    indices: dict[str, Iterator[int]] = defaultdict(count)
    moves = []
    for number, member in sorted(takers.items()):
        former, role = seats.get(number), member.task.role
        free = (index for index in indices[role] if (role, index) not in taken)
        seat = Seat(
            number=number,
            agent=member.agent,
            node=member.node,
            address=member.address,
            handle=member.handle,
            task=member.task,
            command=member.command,
            role_index=former.role_index if former else next(free),
            sources=snapshots.sources_for(gang, former, sources.get(number, [])) if former else (),
            since=gang.job.round,
            peer_port=member.peer_port,
            failure_domain=member.failure_domain,
        )
        moves.append(Move(seat, former))
    return moves
