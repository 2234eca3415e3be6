"""The faults, and what must be true after them."""

import itertools
import json
import re
import signal
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from types import MappingProxyType

from tests.chaos import bad_nodes
from tests.chaos.network import FABRIC_INTERFACE, can_lose_packets
from tests.support.cluster import TRAIN, until
from tests.support.etcd import stored
from tests.support.processes import signal_all

VETERAN = "veteran"  # Its agent is never killed, so that a leak would show in it.


class Storm:
    """Faults are named after the methods that cause them."""

    script = Path(__file__).with_name("victim.py")
    script_flags = ()
    policy = MappingProxyType(
        {
            "max_restarts": "unlimited",
            "placement": {"reuse_after": 0},
            "stragglers": {"action": "replace", "window": 10},
        }
    )
    timeouts = MappingProxyType({"node_lost": 5, "hang": 6, "stop_grace": 2})
    share_of_bad_nodes = 0.1
    weights = MappingProxyType(
        {
            "kill_worker": 14,
            "stop_worker": 1,
            "hang_worker": 1,
            "kill_agent": 1,
            "kill_node": 1,
            "preempt": 1,
            "freeze_node": 2,
            "freeze_agent": 1,
            "pause_node": 2,
            "kill_etcd_member": 2,
            "freeze_etcd_member": 1,
            "partition": 2,
        }
    )
    second_faults = ("kill_node", "preempt", "kill_etcd_member")  # in the first one's restart
    fatal = ("kill_agent", "kill_node", "preempt")  # to the agent
    harmless = ("pause_node", "kill_etcd_member", "freeze_etcd_member")  # These cause no restart.

    def __init__(self, cluster, members, network, chance):
        self.cluster, self.members, self.network, self.chance = cluster, members, network, chance
        self.faults, self.recoveries = Counter(), defaultdict(list)
        self.in_restarts = 0
        has_bad_links = network and can_lose_packets()
        self.bad_nodes = bad_nodes.OF_WORKERS | (bad_nodes.OF_LINKS if has_bad_links else {})
        self._spoiled = set()  # nodes
        self._further_restarts = 0  # that are allowed, beyond one for each fault
        self.samples = []
        self.problems = []  # They fail the run at its end, so that one run can show several.
        self._names = (f"node{number}" for number in itertools.count())
        self._places = {}  # each node's network namespace and address
        self._rejoined = set()  # a node's last round before it may change seats, and the node
        self._may_overlap = set()  # rounds of which a part was frozen or cut off

    def begin(self):
        cluster = self.cluster
        cluster.workers, cluster.has_zombies = 2, True
        cluster.script = [self.script, *self.script_flags]
        cluster.write("steps", str(10**9))
        cluster.policy(**self.policy, timeouts=dict(self.timeouts))
        for node in (VETERAN, next(self._names), next(self._names)):
            self._start(node)
        self._until_training(1)
        until(lambda: sum(s["warm"] for s in self._status()["seats"]) == 2)

    def strike(self):
        """One fault, or two with the second in the restart that the first has caused."""
        if self.chance.random() < self.share_of_bad_nodes:
            self.spoil_a_node(self.chance.choice(list(self.bad_nodes)))
            return
        status = self._status()
        weights = self._possible_faults(status)
        [name] = self.chance.choices(list(weights), list(weights.values()))
        self._recover(name, status)
        self._sample()

    def _possible_faults(self, status):
        return {name: n for name, n in self.weights.items() if self.network or name != "partition"}

    def _recover(self, name, status):
        """Cause the fault, and wait until the job trains and has a spare again."""
        began, names = time.monotonic(), [name]
        restarts, afterwards = self._hit(name, status)
        if restarts and self.chance.random() < 0.25:
            until(
                lambda: (
                    self._status()["round"] > status["round"]
                    or self._status()["phase"] != "running"
                )
            )
            names.append(self.chance.choice(self.second_faults))
            _, and_then = self._hit(names[1], self._status(), sparing=afterwards.node)
            self.in_restarts += 1
            and_then()
        started = self._wait_for_recovery(status["round"] + restarts, names)
        if restarts and len(names) == 1:
            self.recoveries[name].append(started - began)
        afterwards()
        until(lambda: self._status()["spares"], "a spare")
        self._until_training(status["round"] + restarts)

    def _wait_for_recovery(self, least, names):
        """Return when training began again after the faults with these names."""
        return self._until_training(least)

    def spoil_a_node(self, kind):
        """Give a seated node one of the `bad_nodes`' faults, and replace it once it is out."""
        status = self._status()
        nodes = [seat["node"] for seat in status["seats"] if seat["node"] != VETERAN]
        if kind == "accepts_nothing" and status["seats"][0]["node"] == VETERAN:
            # Only seat 0 is sure to be called, so the veteran must first be crashed out of it.
            self._hit("kill_worker", status, sparing=status["seats"][1]["node"])
            self._until_training(status["round"] + 1)
            self.spoil_a_node(kind)
            return
        node = nodes[0] if kind == "accepts_nothing" else self.chance.choice(nodes)
        print(f"round {status['round']}: {kind.replace('_', ' ')} ({node})", flush=True)
        self.faults[kind] += 1
        self._spoiled.add(node)
        if kind == "node_is_slow":  # The present spare may have failed too often to be used.
            self._add_spare()
        began = time.monotonic()
        self.bad_nodes[kind](self, node)
        until(lambda: node not in [seat["node"] for seat in self._status()["seats"]], "a move")
        self.recoveries[kind].append(self._until_training(status["round"] + 1) - began)
        assert self._status()["restarts"] <= status["restarts"] + 2, "it took too many restarts"
        self.cluster.on(node).signal(signal.SIGTERM)
        self._remove(self.cluster.on(node))
        if kind == "node_is_slow":  # Until then, another slow node there would pass for the script.
            until(self._has_judged_stragglers, "a window at full speed")
        else:
            self._add_spare()

    def _has_judged_stragglers(self):
        job = json.loads(stored(self.cluster)["job"].value)
        return all(straggler.get("goes_with") == "node" for straggler in job["stragglers"])

    def _add_spare(self):
        self._start(node := next(self._names))
        until(lambda: any(s["node"] == node and s["warm"] for s in self._status()["spares"]))

    def end(self):
        """Return the final weights, and those of as many steps without faults."""
        cluster = self.cluster
        steps = self._last_step() + 60
        cluster.write("steps", str(steps))
        assert cluster.resilient("restart")[0] == 0
        cluster.finish()
        until(lambda: not cluster.processes(), "every process to end")
        self._check_promises()
        [weights] = set(re.findall("final weights: (.*)", self._output()))
        line = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 4]
        calm = cluster.torchrun(*line, *self._calm_command(steps))
        while calm.is_running:
            time.sleep(0.5)
        return weights, calm.says("final weights: (.*)")[1]

    def _last_step(self):
        return max(map(int, re.findall(r"step (\d+): loss", self._output())))

    def _calm_command(self, steps):
        return [TRAIN, "--steps", steps, "--checkpoint-dir", "calm"]

    def findings(self):
        """Return further lines for the report."""
        return []

    def growth(self):
        """Of the veteran agent and of etcd: each measure in the second and in the last quarter.

        Seat 0 and the arbiter have more to hold, so only its most frequent role is compared.
        """
        quarter = max(1, len(self.samples) // 4)
        parts = (self.samples[quarter : 2 * quarter], self.samples[-quarter:])
        early, late = (Counter(role for role, _ in part) for part in parts)
        for role, count in (early & late).most_common(1):
            for name in self.samples[0][1] if count >= 3 else ():
                yield name, *(median(s[name] for r, s in part if r == role) for part in parts)

    # Each fault returns whether it must cause a restart, and what is to be done after that.

    def kill_worker(self, agent, workers):
        signal_all([self.chance.choice(workers)], signal.SIGKILL)
        return True, lambda: None

    def stop_worker(self, agent, workers):
        signal_all([self.chance.choice(workers)], signal.SIGSTOP)
        return True, lambda: None

    def hang_worker(self, agent, workers):
        self.cluster.order(self.chance.choice(workers), "")
        return True, lambda: None

    def kill_agent(self, agent, workers):
        agent.signal(signal.SIGKILL)
        return True, lambda: self._replace(agent)

    def kill_node(self, agent, workers):
        agent.signal_node(signal.SIGKILL)
        return True, lambda: self._replace(agent)

    def preempt(self, agent, workers):
        agent.signal(signal.SIGTERM)
        return True, lambda: self._replace(agent)

    def freeze_node(self, agent, workers):
        agent.signal_node(signal.SIGSTOP)
        return True, lambda: agent.signal_node(signal.SIGCONT)

    def freeze_agent(self, agent, workers):
        agent.signal(signal.SIGSTOP)
        return True, lambda: agent.signal(signal.SIGCONT)

    def partition(self, agent, workers):
        self.network.cut(agent.node)
        return True, lambda: self.network.mend(agent.node)

    def pause_node(self, agent, workers):
        agent.signal_node(signal.SIGSTOP)
        time.sleep(self.timeouts["node_lost"] / 3)
        agent.signal_node(signal.SIGCONT)
        return False, lambda: None

    def kill_etcd_member(self, agent, workers):
        member = self.chance.choice(self.members)
        member.kill()
        time.sleep(1)
        return False, lambda: (member.start(self.members), member.wait_until_ready())

    def freeze_etcd_member(self, agent, workers):
        member = self.chance.choice(self.members)
        member.process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        return False, lambda: member.process.send_signal(signal.SIGCONT)

    def _hit(self, name, status, sparing=None):
        spared = (sparing, name in self.fatal and VETERAN)
        nodes = [seat["node"] for seat in status["seats"] if seat["node"] not in spared]
        nodes = [node for node in nodes if self.cluster.on(node).is_running]
        if not nodes:
            return self._hit("kill_etcd_member", status)
        agent = self.cluster.on(self.chance.choice(nodes))
        print(f"round {status['round']}: {name.replace('_', ' ')} ({agent.node})", flush=True)
        pids = {e.pid for e in self.cluster.journal("started") if e.round == status["round"]}
        workers = [process for process in agent.family() if process.pid in pids]
        if name in ("freeze_node", "partition"):
            self._may_overlap.add(status["round"])
        self.faults[name] += 1
        restarts, then = getattr(self, name)(agent, workers)
        then.node = agent.node
        return restarts, then

    def _start(self, node):
        if not self.network:
            return self.cluster.start(node)
        if node not in self._places:
            self._places[node] = self.network.add(node)
        namespace, address = self._places[node]
        env = {"TEST_NETWORK": namespace, "GLOO_SOCKET_IFNAME": FABRIC_INTERFACE}
        return self.cluster.start(node, "--local-addr", address, env=env)

    def _replace(self, agent):
        assert agent.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM)
        self._remove(agent)
        self._start(next(self._names))

    def _remove(self, agent):
        agent.wait()
        if self.network:
            self.network.remove(agent.node)

    def _status(self):
        def read():
            code, output = self.cluster.resilient("status", "--json")
            return code == 0 and json.loads(output)

        return until(read, "etcd")

    def _until_training(self, least):
        """Return when the last rank of the present round took its steps."""

        def is_training():
            time.sleep(0.2)
            status = self._status()
            assert status["phase"] not in ("failed", "succeeded"), status["reason"]
            ranks = [e for e in self.cluster.journal("training") if e.round == status["round"]]
            is_whole = all(seat["state"] == "running" for seat in status["seats"])
            return is_whole and status["round"] >= least and len(ranks) == 4 and ranks[-1].time

        return until(is_training, f"round {least}")

    def _sample(self):
        status = self._status()
        seat = next((seat["seat"] for seat in status["seats"] if seat["node"] == VETERAN), None)
        self.samples.append(((seat, status["arbiter"] == VETERAN), self._measures()))

    def _measures(self):
        veteran = self.cluster.on(VETERAN).process
        lasting = ("events/", "pulses/", "nodes/", "excluded/")
        keys = [key for key in stored(self.cluster) if not key.startswith(lasting)]
        return {
            "memory in MiB": round(veteran.memory_info().rss / 2**20),
            "descriptors": veteran.num_fds(),
            "keys besides the history and the exclusions": len(keys),
        }

    def _expect(self, condition, problem):
        if not condition:
            self.problems.append(f"round {self._status()['round']}: {problem}")
            print(f"PROBLEM in {self.problems[-1]}", flush=True)

    def _output(self):
        return "".join(agent.output for agent in self.cluster.agents)

    def _check_promises(self):
        self.cluster.check_promises()
        started = self.cluster.journal("started")
        assert {worker.world_size for worker in started} == {4}
        for worker in started:
            assert set(worker.overlaps) <= self._may_overlap, f"an old round lived on: {worker}"
        seats = {(worker.round, worker.node): worker.rank // 2 for worker in started}
        for (round_, node), seat in seats.items():
            has_moved = seats.get((round_ + 1, node), seat) != seat
            assert not has_moved or (round_, node) in self._rejoined, (
                f"{node} moved after {round_=}"
            )
        harmless = sum(self.faults[name] for name in self.harmless)
        status, allowed = self._status(), self.faults.total() - harmless + len(self._spoiled)
        allowed += self._further_restarts
        self._expect(status["restarts"] - 1 <= allowed, "too many restarts")
        assert {e["node"] for e in status["excluded"]} <= self._spoiled, (
            "a healthy node is excluded"
        )
