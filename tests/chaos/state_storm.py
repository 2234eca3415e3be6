"""The storm for a job with a `State`: drains and disk errors too, and checks on every restore."""

import re
import signal
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from elastic_agent.platforms.plain import EXIT_EXCLUDED
from tests.chaos import bad_disk
from tests.chaos.storm import VETERAN, Storm
from tests.support.cluster import until

SHARE_WITH_A_BAD_DISK = 0.12  # of the restarts
# The victim takes a snapshot every 5 steps at least. The last one may not have its copy yet.
MOST_STEPS_LOST = 12
STEPS_A_SECOND = 5  # at most
MOST_RESTARTS_WITHOUT_A_SAVE = 10
LONG_OUTAGE = 12  # seconds. A save gives up its retries before that.
NEVER_SAID = ("StateLostError", "SNAPSHOTS HAVE STOPPED", "is incomplete", "is from another run")
PLANNED = ("drain", "preempt")


class Restore(NamedTuple):
    step: int
    source: str  # "memory" or "disk"
    lost: int  # steps


class StateStorm(Storm):
    script = Path(__file__).with_name("state_victim.py")
    # A restore from disk waits until the agent's child has imported torch, which may take 30 s on
    # a busy machine. A planned stop needs time for its save.
    timeouts = Storm.timeouts | {"node_lost": 8, "hang": 45, "stop_grace": 5}
    spares = 2  # With two, fewer restarts wait for a cold start.
    share_of_bad_nodes = 0.01
    weights = Storm.weights | {
        "kill_worker": 22,
        "stop_worker": 0.25,
        "hang_worker": 0.25,
        "kill_node": 2,
        "freeze_node": 1,
        "partition": 1,
        "drain": 4,
        "kill_both_nodes": 2,
        "disk_fails": 3,
        "disk_stalls": 3,
    }
    second_faults = (*Storm.second_faults, "drain")
    fatal = (*Storm.fatal, "drain", "kill_both_nodes")
    harmless = (
        *Storm.harmless,
        *(f"disk_{kind}{when}" for kind in bad_disk.KINDS for when in ("", "_in_a_restart")),
    )

    def __init__(self, cluster, *others):
        super().__init__(cluster, *others)
        self.disk = bad_disk.BadDisk(cluster, "checkpoints")
        self.restores = defaultdict(list)  # by the kind of incident
        self._checked = 1  # the last round whose restore is checked
        self._last_save = 0, 1  # its step, and the round in which it was first seen
        self._unsnapshotted = 0  # the steps that the present fault may let pass without a snapshot
        self._outage = None  # the disk's fault in the present restart
        (cluster.folder / "reached").mkdir()

    def begin(self):
        super().begin()
        for _ in range(1, self.spares):
            self._add_spare()
        self._until_saved()

    def strike(self):
        before, saved = self.faults.copy(), self.disk.saved_step()
        super().strike()
        self._check_restores(list((self.faults - before).elements()), saved)
        self._check_saves()

    def spoil_a_node(self, kind):
        saved = self.disk.saved_step()
        super().spoil_a_node(kind)
        self._check_restores([kind], saved)

    def end(self):
        weights = super().end()
        last = int((self.cluster.folder / "steps").read_text())
        assert self.disk.saved_step() == last, "the last step is not saved"
        return weights

    def findings(self):
        for incident, restores in sorted(self.restores.items()):
            lost = [restore.lost for restore in restores]
            from_memory = sum(restore.source == "memory" for restore in restores)
            yield (
                f"after {incident}: {len(restores)} restores, {from_memory} from memory. "
                f"Steps lost: {median(lost):g} in the median, {max(lost)} at most"
            )

    def drain(self, agent, workers):
        self._order("drain", agent.node)

        def revive():
            assert agent.wait() == EXIT_EXCLUDED
            self._bring_back(agent.node)

        return True, revive

    def _bring_back(self, node):
        rounds = (e.round for e in self.cluster.journal("started") if e.node == node)
        self._rejoined.add((max(rounds, default=0), node))
        self._order("revive", node)
        self._start(node)

    def freeze_agent(self, agent, workers):
        """Seat 0's agent serves the store. While it is frozen, the job trains with no snapshots."""
        if self._status()["seats"][0]["node"] == agent.node:
            self._unsnapshotted = self.timeouts["node_lost"] * STEPS_A_SECOND
        return super().freeze_agent(agent, workers)

    def kill_both_nodes(self, agent, workers):
        """Every copy in memory is lost, unless the veteran has an old one."""
        agents = [self.cluster.on(seat["node"]) for seat in self._status()["seats"]]
        for one in agents:
            one.signal_node(signal.SIGKILL)
        self._replace(agents[0])
        return True, lambda: self._replace(agents[1])

    def disk_fails(self, agent, workers):
        return self._train_through_an_outage("fails")

    def disk_stalls(self, agent, workers):
        return self._train_through_an_outage("stalls")

    def _train_through_an_outage(self, kind):
        round_ = self._status()["round"]
        self.disk.spoil(kind)
        until(lambda: self.disk.was_met(kind), "a call on the bad disk")
        time.sleep(LONG_OUTAGE if self.chance.random() < 0.1 else 0)
        step = self._last_step()
        until(lambda: self._last_step() > step + 5, "training on a bad disk")
        self._mend_disk()
        self._expect(self._status()["round"] == round_, "a bad disk has caused a restart")
        return False, lambda: None

    def _possible_faults(self, status):
        faults = super()._possible_faults(status)
        if any(seat["node"] == VETERAN for seat in status["seats"]):
            del faults["kill_both_nodes"]
        return faults

    def _recover(self, name, status):
        """In some restarts, the disk is bad from just before the fault."""
        if name not in self.harmless and self.chance.random() < SHARE_WITH_A_BAD_DISK:
            self._outage = kind = self.chance.choice(bad_disk.KINDS)
            print(f"round {status['round']}: disk {kind} in the restart", flush=True)
            self.faults[f"disk_{kind}_in_a_restart"] += 1
            self.in_restarts += 1
            self.disk.spoil(kind)
        super()._recover(name, status)
        if self._outage:
            self._outage = None
            self._mend_disk()

    def _wait_for_recovery(self, least, names):
        """With the state in memory, training must go on while the disk is still bad."""
        if self._outage and may_lose_memory(names):
            until(lambda: any(e.round >= least for e in self.cluster.journal("started")), "a round")
            time.sleep(3)
            self.disk.mend()
            return super()._wait_for_recovery(least, names)
        started = super()._wait_for_recovery(least, names)
        assert not self._outage or self.disk.was_met(self._outage), "the disk was not used"
        return started

    def _mend_disk(self):
        self.disk.mend()
        self._until_saved()

    def _until_saved(self):
        """Wait for the checkpoint of a step that the job has yet to reach."""
        step = self._last_step()
        until(lambda: self.disk.saved_step() > step, f"a checkpoint after step {step}")

    def _order(self, *words):
        code, output = self.cluster.resilient(*words)
        assert code == 0, output

    def _check_restores(self, names, saved):
        """Check the rounds since the last call. `saved` was on disk before these faults."""
        names = [name for name in names if name not in self.harmless]
        incident = "one fault"
        if may_lose_memory(names):
            incident = "faults on both nodes"
        elif len(names) == 1 and names[0] in PLANNED:
            incident = "a drain or SIGTERM"
        for _, restore in self._new_restores():
            self.restores[incident].append(restore)
            self._expect(restore.step >= saved, f"step {saved} was on disk")
            if incident != "faults on both nodes":
                most = 0 if incident == "a drain or SIGTERM" else MOST_STEPS_LOST
                most += self._unsnapshotted
                self._expect(restore.source == "memory", f"{names} lost the state in memory")
                self._expect(restore.lost <= most, f"{names} cost more than {most} steps")
        self._unsnapshotted = 0

    def _new_restores(self):
        """Yield each round since the last call that has restored, with its restore."""
        latest = self._status()["round"]
        for round_ in range(self._checked + 1, latest + 1):
            restore = self._restore_of(round_)
            assert restore or round_ < latest, f"round {round_} has not said what it restored"
            if restore:
                print(f"round {round_}: {restore}", flush=True)
                yield round_, restore
        self._checked = latest

    def _restore_of(self, round_):
        """Return None if the round ended before its restore."""
        started = self.cluster.journal("started")
        node = next((e.node for e in started if (e.round, e.rank) == (round_, 0)), None)
        output = "".join(agent.output for agent in self.cluster.agents if agent.node == node)
        before, found, _ = output.partition(f"round {round_} has restored")
        if not found:
            return None
        line = re.findall(r"restored step .*|there is nothing to restore", before)[-1]
        match = re.match(r"restored step (\d+) from (memory)?", line)
        assert match, f"round {round_} began at step 0"
        step = int(match[1])
        return Restore(step, match[2] or "disk", max(0, self._last_step(before=round_) - step))

    def _check_saves(self):
        step, round_ = self.disk.saved_step(), self._checked
        if step > self._last_save[0]:
            self._last_save = step, round_
        starved = round_ - self._last_save[1]
        self._expect(starved <= MOST_RESTARTS_WITHOUT_A_SAVE, f"no save in {starved} restarts")

    def _check_promises(self):
        super()._check_promises()
        output = self._output()
        for words in NEVER_SAID:
            self._expect(words not in output, f"an agent has said {words!r}")

    def _last_step(self, before=float("inf")):
        """The last step that rank 0 has committed, in the latest round that has trained."""
        files = {int(path.name): path for path in (self.cluster.folder / "reached").iterdir()}
        texts = (files[round_].read_text() for round_ in sorted(files)[::-1] if round_ < before)
        return int(next(filter(None, texts), 0))

    def _calm_command(self, steps):
        return [self.script, "--calm"]

    def _measures(self):
        return super()._measures() | {
            "entries in the checkpoint folder": len(list(self.disk.folder.iterdir())),
            "processes of the agent": len(self.cluster.on(VETERAN).family()),
        }


def may_lose_memory(names):
    """Whether these faults, all in one restart, may take a snapshot together with its copy."""
    keep_memory = ("kill_worker", "stop_worker", "hang_worker", "kill_etcd_member", "drain")
    return "kill_both_nodes" in names or sum(name not in keep_memory for name in names) > 1
