"""Pure: which arguments an agent must give the script, to get a seat in a job.

The seats of the first round set the rule. Every later agent must have the arguments that they agree
on. An argument that differs between them, such as `--run-name $HOSTNAME`, may have any value.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rendezvous.core.gang import Decision
from rendezvous.records.agents import AgentRecord
from rendezvous.records.job import Event, Job
from rendezvous.records.spec import Task, TaskArguments
from rendezvous.util.text import abridged

FIX = (
    "Give the script the same arguments on every node. Only those that differed between the seats "
    "at the launch may differ. If this is another job, give it another --rdzv-id."
)


def at_launch(seated: Iterable[AgentRecord]) -> tuple[TaskArguments, ...]:
    by_task: dict[Task, list[Mapping[str, str]]] = defaultdict(list)
    for member in seated:
        by_task[member.task].append(member.arguments)
    return tuple(_compare(task, given) for task, given in by_task.items())


def misfit(job: Job, agent: AgentRecord) -> str | None:
    """Say why the agent can never get a seat in this run, if that is so."""
    if job.layout.tasks and agent.task not in job.layout.tasks:
        running = abridged([_describe(task) for task in job.layout.tasks])
        return f"it runs {running}, and this agent would run {_describe(agent.task)}"
    rule = next((rule for rule in job.layout.arguments if rule.task == agent.task), None)
    if rule is None:
        return None
    names = [
        name
        for name in {**rule.common, **agent.arguments}
        if name not in rule.varying and rule.common.get(name) != agent.arguments.get(name)
    ]
    if not names:
        return None
    return f"this agent gives {agent.task.script} other arguments ({abridged(names)})"


def with_warning(decision: Decision) -> Decision:
    """Warn when a seat's varying arguments change. The script may use one to pick its data."""
    job = decision.job
    changed = [
        move.seat
        for move in decision.moves
        if move.former and move.former.command not in ("", move.seat.command)
    ]
    tasks = {seat.task for seat in changed}
    if not (
        names := [n for rule in job.layout.arguments if rule.task in tasks for n in rule.varying]
    ):
        return decision
    seats = abridged([f"seat {seat.number} on {seat.node}" for seat in changed])
    warning = (
        f"from round {job.round} on, the script has OTHER ARGUMENTS than before in {seats}: "
        f"{abridged(names)} differed between the nodes at the launch, so any value is accepted. "
        "If the value affects the training, have the script derive it from GROUP_RANK."
    )
    event = Event(type="other_arguments", round=job.round, message=warning, node=changed[0].node)
    job = job.replace(layout={"other_arguments": warning})
    return replace(decision, job=job, events=(*decision.events, event))


def _compare(task: Task, given: list[Mapping[str, str]]) -> TaskArguments:
    common = {
        name: value
        for name, value in given[0].items()
        if all(other.get(name) == value for other in given)
    }
    varying = {name for arguments in given for name in arguments} - common.keys()
    return TaskArguments(task=task, common=common, varying=tuple(sorted(varying)))


def _describe(task: Task) -> str:
    return f"{task.script} as role {task.role}"
