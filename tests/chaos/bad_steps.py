"""Adds steps with a wrong result to the storm for a job with a `State`, and checks each verdict."""

import json
import time
from collections import Counter, defaultdict
from statistics import median
from typing import NamedTuple

from elastic_agent.platforms.plain import EXIT_EXCLUDED
from tests.chaos.state_storm import MOST_STEPS_LOST, StateStorm
from tests.chaos.storm import VETERAN
from tests.support.cluster import until
from tests.support.observed import client


class Kind(NamedTuple):
    weight: int
    places: tuple[str, ...]
    stays_with: str | None  # "node" or "rank". None if the fault happens once.
    verdict: str
    most_restarts: int


KINDS = {
    "nan_in_the_loss": Kind(3, ("loss",), None, "transient", 1),
    "nan_in_the_backward_pass": Kind(3, ("gradient",), None, "transient", 1),
    "nan_in_the_batch": Kind(3, ("batch",), None, "transient", 1),
    "node_computes_nans": Kind(4, ("loss", "gradient"), "node", "hardware", 3),
    "bad_batch": Kind(4, ("batch",), "rank", "data_or_model", 3),
    "flipped_bit": Kind(3, ("weights",), None, "hardware", 1),
}
# A NaN in the batch gives no strike, because the repeated step has other inputs.
GIVE_A_STRIKE = ("nan_in_the_loss", "nan_in_the_backward_pass")
# Rounding may undo a flip of a lower bit before the replicas are next compared.
BITS = range(8, 23)


class BadStepStorm(StateStorm):
    policy = StateStorm.policy | {"bad_steps": {"action": "skip", "max_skips": 1000}}
    share_of_bad_steps = 0.1
    chance_of_a_revival = 1  # after each bad step. Until then, the job has one spare less.

    def __init__(self, cluster, *others):
        super().__init__(cluster, *others)
        self.verdicts = defaultdict(list)  # seconds from the fault, by its name and verdict
        self.notable = Counter()
        self._struck, self._away = set(), []  # nodes with a strike, and excluded nodes
        self._skipped = []  # steps
        (cluster.folder / "wrong").mkdir()

    def strike(self):
        if self.chance.random() >= self.share_of_bad_steps:
            super().strike()
            return
        [name] = self.chance.choices(list(KINDS), [kind.weight for kind in KINDS.values()])
        self.spoil_a_step(name)

    def spoil_a_step(self, name):
        kind, before, saved = KINDS[name], self._status(), self.disk.saved_step()
        seen = self._events()[-1]["number"]
        fault = self._order_a_fault(name, before)
        node = fault["node"]
        event = until(lambda: self._verdicts(seen), f"a verdict on {name}")[0]
        runs = [e for e in self.cluster.journal("spoilt") if e.fault == fault["number"]]
        step = runs[0].step
        self._check_verdict(name, event, runs)
        if kind.stays_with == "node":
            (self.cluster.folder / "wrong" / str(step)).unlink()
        elif kind.stays_with == "rank":  # The batch stays bad, for every later replay.
            self._skipped.append(step)

        is_struck_out = self._check_strike(name, node, event)
        must_leave = is_struck_out or kind.verdict == "hardware"
        if must_leave:
            self._see_off(node, event, has_spare=bool(before["spares"]))
        returning = None
        if self._away and self.chance.random() < self.chance_of_a_revival:
            returning = self._revive()

        is_seated = node in self.cluster.nodes(event["round"])
        restarts_again = kind.verdict == "data_or_model" or (must_leave and is_seated)
        trained = self._until_training(event["round"] + restarts_again)
        self.recoveries[name].append(trained - runs[0].time)
        if name == "flipped_bit":  # A second flip right away would look like the same drift.
            until(lambda: self._last_step() > event["step"] + MOST_STEPS_LOST, "a later snapshot")
        if returning:
            until(lambda: self._is_warm(returning), f"{returning} to be back")
        self._check_aftermath(name, before, kind.most_restarts + is_struck_out)
        self._expect(len(self._verdicts(seen)) == 1, f"{name} got several verdicts")
        self._check_restores_before(step, before["round"], saved)

    def findings(self):
        yield from super().findings()
        for (name, verdict), times in sorted(self.verdicts.items()):
            yield (
                f"{name.replace('_', ' ')}: {len(times)} times {verdict}, "
                f"after {median(times):.1f} s in the median, {max(times):.1f} s at most"
            )
        for what, count in sorted(self.notable.items()):
            yield f"{what}: {count}"

    def _order_a_fault(self, name, status):
        kind, chance = KINDS[name], self.chance
        seats = status["seats"]
        if kind.verdict == "hardware" or (name in GIVE_A_STRIKE and VETERAN in self._struck):
            seats = [seat for seat in seats if seat["node"] != VETERAN]
        seat, workers = chance.choice(seats), self.cluster.workers
        fault = {
            "number": self.faults.total(),
            "earliest": max([self._last_step(), *self._skipped]) + chance.randint(1, 8),
            "rank": seat["seat"] * workers + chance.randrange(workers),
            "node": seat["node"],
            "place": chance.choice(kind.places),
            "stays_with": kind.stays_with,
            "tensor": chance.randrange(1000),
            "index": chance.randrange(1000),
            "bit": chance.choice(BITS),
        }
        spare = "a spare" if status["spares"] else "no spare"
        print(
            f"round {status['round']}: {name.replace('_', ' ')} "
            f"(rank {fault['rank']}, {fault['node']}, {spare})",
            flush=True,
        )
        self.faults[name] += 1
        self.notable[f"bad steps with {spare}"] += 1
        self.cluster.write("wrong/order", json.dumps(fault))
        return fault

    def _check_verdict(self, name, event, runs):
        """`runs` are the worker's own notes of each time that the fault has struck."""
        print(f"round {event['round']}: {event['verdict']}: {event['message']}", flush=True)
        first, last = runs[0], runs[-1]
        began = first.time + time.time() - time.monotonic()
        self.verdicts[name, event["verdict"]].append(event["time"] - began)
        found = event["verdict"], event.get("rank"), event.get("node")
        right = KINDS[name].verdict, last.rank, last.node
        self._expect(found == right, f"the verdict on {name} is {found}, and not {right}")
        # Replicas are compared only at a snapshot.
        latest = first.step + (MOST_STEPS_LOST if name == "flipped_bit" else 0)
        self._expect(
            first.step <= event["step"] <= latest,
            f"the verdict names step {event['step']} for {name} in step {first.step}",
        )

    def _check_strike(self, name, node, event):
        """Return whether the node has got its second strike."""
        is_second = name in GIVE_A_STRIKE and node in self._struck
        if name not in GIVE_A_STRIKE:
            self._expect("strike" not in event["message"], f"{name} has given a strike")
            return False
        words = f"{node} gets its second strike" if is_second else f"{node} gets a strike"
        self._expect(words in event["message"], f"the verdict does not say {words!r}")
        self._struck.add(node)
        self.notable["second strikes" if is_second else "first strikes"] += 1
        return is_second

    def _see_off(self, node, event, has_spare):
        """Wait for the node's exclusion. If no spare can take its seat, provide a node."""
        waits_for_a_spare = event["verdict"] == "transient" and not has_spare
        if waits_for_a_spare:
            self._until_training(event["round"])
            self._expect(node not in self._excluded(), f"{node} is struck out with no spare")
            self._revive()
        assert self.cluster.on(node).wait() == EXIT_EXCLUDED
        self._away.append(node)
        self._expect(self._excluded() == set(self._away), f"not just {node} is excluded")
        if not (has_spare or waits_for_a_spare):
            self._revive()

    def _check_aftermath(self, name, before, most_restarts):
        after = self._status()
        restarts = after["restarts"] - before["restarts"]
        self._expect(restarts <= most_restarts, f"{name} has caused {restarts} restarts")
        self._expect(after["budget_used"] == before["budget_used"], f"{name} was charged")
        self._expect(self._excluded() == set(self._away), f"{self._excluded()} are excluded")
        self._further_restarts += most_restarts - 1
        if KINDS[name].stays_with:  # The second trial may swap the two seats.
            round_ = before["round"] + 1
            seated, then = self.cluster.nodes(round_), self.cluster.nodes(round_ + 1)
            self._expect(seated != then, f"{name} was not tried on another node")
            if is_swap := seated == then[::-1]:
                self._rejoined |= {(round_, node) for node in seated}
            self.notable["trials in a swap" if is_swap else "trials on a spare"] += 1

    def _check_restores_before(self, step, spoilt_round, saved):
        """The round after the fault must begin before it. A trial may then get past it."""
        restores = dict(self._new_restores())
        first = restores[spoilt_round + 1].step
        self._expect(first < step, f"step {first} was restored, but step {step} was bad")
        for restore in restores.values():
            self.restores["a bad step"].append(restore)
            self._expect(restore.step >= saved, f"step {saved} was on disk")
            self._expect(restore.source == "memory", "a bad step lost the state in memory")

    def _revive(self):
        node = self._away.pop(0)
        self._bring_back(node)
        return node

    def _bring_back(self, node):
        self._struck.discard(node)
        super()._bring_back(node)

    def _is_warm(self, node):
        status = self._status()
        agents = status["seats"] + status["spares"]
        return any(agent["node"] == node and agent["warm"] for agent in agents)

    def _excluded(self):
        return {one["node"] for one in self._status()["excluded"]} - self._spoiled

    def _events(self, after=0):
        return list(client(self.cluster).events(after, follow=False))

    def _verdicts(self, after):
        return [event for event in self._events(after) if event.get("verdict")]

    def end(self):
        while self._away:
            node = self._revive()
            until(lambda node=node: self._is_warm(node), f"{node} to be back")
        return super().end()

    def _calm_command(self, steps):
        return [*super()._calm_command(steps), "--omit", *self._skipped]


class OnlyBadSteps(BadStepStorm):
    """Has one spare at most, and often none."""

    script_flags = ("--pause", 0.05)
    # On a busy machine, steps this short vary enough to look like a straggler's.
    policy = BadStepStorm.policy | {"stragglers": {}}
    share_of_bad_steps = 1
    chance_of_a_revival = 0.6
    spares = 1

    def spoil_a_step(self, name):
        super().spoil_a_step(name)
        # A trial's round has more connections. Among other faults, that could pass for a leak.
        self._sample()
