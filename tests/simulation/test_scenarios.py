"""Runs the scenarios in `scenarios/`, which are the specification of blame and seating.

A scenario is text. A line that begins with `>` is something that happens. The lines below it are
all the decisions that follow within a minute. Nodes are letters, with one agent and one rank each.
A second `>` in a line is something that happens half a second later.

    > launch 2 seats on a b c    the agents start in this order
    > policy {max_restarts: 9}   before the launch, in YAML
    > start d                    another agent
    > crash a b: TEXT            the workers on these nodes raise this error, once
    > always crash b: TEXT       from now on, soon after each start; "seat 1" may stand for a node
    > hang b                     the worker on this node stops making progress
    > cut b                      the node's training network fails, for good
    > slow b                     the node takes twice as long over a step
    > kill b                     the node's agent dies
    > signal b                   the node's agent gets SIGTERM
    > drain b, revive b          an operator's order
    > wait 600                   seconds
    > status                     why each spare has no seat
"""

import asyncio
import random
from pathlib import Path

import pytest
import yaml

from elastic_agent.client import views
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.reporting.events import cause_json
from rendezvous.core import orders
from rendezvous.records.nodes import Exclusion
from tests.simulation import clock
from tests.simulation.world import World
from tests.support import outputs

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


class Scenario:
    def __init__(self):
        self.world, self.policy, self.events_seen = None, {}, 0

    async def play(self, line):
        """Make the line happen, and return the decisions that follow."""
        line, _, next_moment = line.partition(" > ")
        command, _, text = line.partition(": ")
        world = self.world
        match command.split():
            case ["policy", *_]:
                self.policy = yaml.safe_load(line.removeprefix("policy"))
                return []
            case ["status"]:
                spares = views.status(await world.view())["spares"]
                return [f"spare {spare['node']}: {spare['why_no_seat']}" for spare in spares]
            case ["launch", size, "seats", "on", *nodes]:
                policy = RestartPolicy(timeouts={"hang": 10}, **self.policy)
                self.world = World(random.Random(0), int(size), policy, idles_when_excluded=True)
                for node in nodes:
                    self.world.start(node)
                    await asyncio.sleep(0.2)
            case ["start", node]:
                world.start(node)
            case ["crash", *nodes]:
                for node in nodes:
                    self.agent_on(node).worker.end(exit_code=1, stderr=outputs.traceback(text))
            case ["always", "crash", *place]:
                self.always_crash(" ".join(place), text)
            case ["hang", node]:
                self.agent_on(node).worker.is_stuck = True
            case ["cut", node]:
                world.flaws.give(node, "is cut off")
            case ["slow", node]:
                world.flaws.slowness[node] = 2
            case ["kill", node]:
                self.agent_on(node).kill(silently=False)
            case ["signal", node]:
                self.agent_on(node).agent.stop(15)
            case ["drain", node]:
                exclusion = Exclusion(node=node, reason="", order="drain")
                await world.order(lambda gang: orders.take_out(gang, exclusion))
            case ["revive", node]:
                await world.order(lambda gang: orders.revive(gang, node))
            case ["wait", seconds]:
                await asyncio.sleep(float(seconds))
            case _:
                raise ValueError(f"unknown command: {line}")
        if next_moment:
            await asyncio.sleep(0.5)
            return await self.play(next_moment)
        await asyncio.sleep(60)
        events, self.events_seen = self.world.events[self.events_seen :], len(self.world.events)
        return [self.describe(event) for event in events]

    def agent_on(self, node):
        [process] = (process for process in self.world.living if process.node == node)
        return process

    def always_crash(self, place, error):
        flaws, before = self.world.flaws, self.world.flaws.error_of
        flaws.error_of = lambda worker: (
            error if place in (worker.process.node, f"seat {worker.rank}") else before(worker)
        )
        for worker in self.world.running:
            flaws.on_start(worker)

    def describe(self, event):
        if event.type == "started":
            ranks = {w.rank: w.process.node for w in self.world.workers if w.round == event.round}
            return f"round {event.round} runs on {' '.join(ranks[n] for n in sorted(ranks))}"
        if event.type in ("restarting", "failed"):
            why, node = event.cause.stop_reason or event.cause.kind, cause_json(event.cause)["node"]
            where = (
                f"seen on {node}, which is not blamed" if event.cause.widespread else f"on {node}"
            )
            if event.cause.kind == "hardware":
                where = f"on {node}"
            what = "job fails" if event.type == "failed" else f"round {event.round} ends"
            return f"{what}: {why} {where if node else 'with no culprit'}"
        return f"{event.type} {event.node or ''}".strip()


async def transcript(text):
    """Return the scenario with the decisions that are really made."""
    scenario, lines = Scenario(), []
    for line in text.splitlines():
        if line.startswith(">"):
            lines += [line, *await scenario.play(line.removeprefix(">").strip())]
        elif not line or line.startswith("#"):
            lines.append(line)
    assert scenario.world.broken == []
    return lines


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    random.seed(0)  # for the moments at which the probes are read
    text = path.read_text()
    assert clock.run(transcript(text)) == text.splitlines()
