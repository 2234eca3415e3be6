"""Pure: which version of the user's code a round runs, and which agents can run that version.

The seats read their files when the first round starts, and again after `resilient restart`. Every
other round runs what was read then. The store has only digests and names: an agent that lacks a
version fetches the files from another agent.
"""

from collections import defaultdict

from rendezvous.core.gang import Decision, Gang, Wait, announce
from rendezvous.records.agents import AgentRecord
from rendezvous.records.base import Endpoint
from rendezvous.records.code import Code, CodeDigests, CodeOrigin, CodeVersion, HeldCode, Update
from rendezvous.records.job import Event, Job
from rendezvous.records.spec import Task
from rendezvous.util.text import abridged, duration

MAX_WRITTEN = 256


def for_round(job: Job) -> Code:
    """Return the `Code` with which the job's next round starts."""
    code = job.code.replace(changed=())
    if code.current and not code.is_outdated:
        return code
    update = code.update
    if code.current and not update:
        update = Update(previous=code.current, step=job.training.reached)
    return code.replace(current=CodeVersion(round=job.round), is_outdated=False, update=update)


def can_run(gang: Gang, member: AgentRecord) -> bool:
    code, held = gang.job.code, member.code
    if held is None or code.current is None or code.is_outdated:
        return True
    origin = code.current.origin_of(member.task)
    lacks_modules = origin and member.agent not in gang.seats and held.modules < origin.modules
    return code.current.round in held.versions and not (held.changed or lacks_modules)


def follow(gang: Gang) -> Decision | None:
    """Record what the agents have said about their code."""
    code = latest(gang)
    return None if code == gang.job.code else Decision(gang.job.replace(code=code))


def latest(gang: Gang) -> Code:
    job, code = gang.job, gang.job.code
    held = {agent: member.code for agent, member in gang.members.items() if member.code}
    written = dict.fromkeys([*code.written, *(name for h in held.values() for name in h.written)])
    code = code.replace(written=tuple(written)[:MAX_WRITTEN])
    if (version := code.current) is None:
        return code
    if not version.origins:
        seated = {agent: one for agent, one in held.items() if agent in gang.seats}
        if not seated or any(version.round not in one.versions for one in seated.values()):
            # A round that ends before every seat has read its files has not run them.
            return code if job.phase == "running" else code.replace(current=None)
        version = version.replace(origins=_origins(gang, seated))
        if not any(one.is_edited for one in seated.values()):
            code = code.replace(update=None)
    origins = tuple(_with_server(gang, version, origin) for origin in version.origins)
    return code.replace(current=version.replace(origins=origins))


def unable(gang: Gang) -> list[AgentRecord]:
    """Return the agents that are ready for the round, and cannot run its code."""
    ready = (member for member in gang.members.values() if member.ready_for == gang.job.round)
    return [member for member in ready if gang.is_usable(member) and not can_run(gang, member)]


def wait_for(gang: Gang, needed: list[AgentRecord], limit: float, waited: float) -> Decision | Wait:
    """Hold the round until the `needed` agents can run its code, for `limit` seconds at most."""
    job = gang.job
    names = sorted({name for member in needed if member.code for name in member.code.changed})
    nodes = abridged(sorted({member.node for member in needed}))
    problem = f"the job's code has not reached {nodes}"
    if names:
        problem = f"{abridged(names)} has changed on {nodes}, and no agent could keep the original"
    if waited >= limit:
        reason = f"the job failed: {problem}. It has waited {duration(limit)} for that to change."
        return announce(job.replace(phase="failed", reason=reason))
    if not names or job.code.changed:
        return Wait(problem, limit - waited)
    reason = (
        f"round {job.round} waits for up to {duration(limit)}: {problem}. Put it back, or run "
        "`resilient restart` to continue with the files as they are now."
    )
    event = Event(type="code_changed", round=job.round, message=reason, node=needed[0].node)
    code = job.code.replace(changed=tuple(names)[:MAX_WRITTEN])
    return Decision(job.replace(reason=reason, code=code), events=(event,))


def _origins(gang: Gang, seated: dict[str, HeldCode]) -> tuple[CodeOrigin, ...]:
    by_task: dict[Task, list[CodeDigests]] = defaultdict(list)
    for agent, held in seated.items():
        by_task[gang.seats[agent].task].append(held.digests)
    return tuple(
        CodeOrigin(
            task=task,
            digests=CodeDigests(
                source=_unanimous({one.source for one in digests}),
                configuration=_unanimous({one.configuration for one in digests}),
            ),
        )
        for task, digests in by_task.items()
    )


def _unanimous(digests: set[str]) -> str:
    return digests.pop() if len(digests) == 1 else ""


def _with_server(gang: Gang, version: CodeVersion, origin: CodeOrigin) -> CodeOrigin:
    """Pick the agent with the most modules as the server.

    On a tie, avoid an excluded node, whose network may be at fault. Then keep the present server.
    """
    servers = [
        (
            member.code.modules,
            member.node not in gang.excluded,
            Endpoint(address=member.address, port=member.code.port),
        )
        for member in gang.members.values()
        if member.code and member.task == origin.task and version.round in member.code.versions
        if member.node not in gang.excluded or gang.excluded[member.node].order != "mark-dead"
    ]
    modules, _, server = max(
        servers, key=lambda one: (*one[:2], one[2] == origin.server), default=(0, False, None)
    )
    return origin.replace(server=server, modules=modules)
