"""The real agent, member and arbiter against a real etcd, all in this process, with no workers."""

import asyncio
import gc
import logging
import random
import resource
import uuid
from collections import Counter
from statistics import median

import psutil

from benchmarks import c10d
from elastic_agent.agent.assembly import assemble
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.reporting.job_log import log_job
from elastic_agent.workers import WorkerExit
from rendezvous.agent_port import AgentPort
from rendezvous.options import Conf
from rendezvous.participant import connect
from rendezvous.records.faults import Fault
from rendezvous.records.spec import JobSpec, Task
from rendezvous.settings import JoinRequest, etcd_settings
from rendezvous.store import gateway
from rendezvous.util.aio import Condition, forever, now, within
from tests.simulation.code import Code, Disk

SIZES = (32, 256, 1024, 2048)
DISK = Disk()
POLICY = RestartPolicy(max_restarts="unlimited")
traffic = Counter()


class Counting(gateway._Connection):
    def send(self, path, body, token):
        self._kind = "renewals" if path == "lease/keepalive" else "requests"
        traffic[self._kind] += 1
        traffic[f"bytes of {self._kind}"] += len(body)
        super().send(path, body, token)

    async def receive(self):
        data = await super().receive()
        traffic[f"bytes of {self._kind}"] += len(data)
        return data


class Node:
    """An agent, with stand-ins for its launcher, workers, round store, checker and probes."""

    reached = 0

    def __init__(self, gang):
        self._gang = gang
        self.is_assembled = asyncio.Event()
        self._task = asyncio.create_task(self._live())

    async def _live(self):
        gang = self._gang
        request = JoinRequest(gang.settings, gang.size, uuid.uuid4().hex[:12], "127.0.0.1")
        async with (
            AgentPort.open(gang.settings.ports) as port,
            connect(request, port, POLICY.timeouts.node_lost) as connections,
        ):
            self._store, self._beacon = connections.store, connections.beacon
            lifecycle = assemble(
                request,
                connections,
                task=Task(role="default", script="train.py"),
                spec=JobSpec(size=gang.size, workers_per_seat=8),
                policy=POLICY,
                launcher=self,
                round_store=self,
                checker=self,
                probes=self,
                code=Code(DISK),
                optional_tasks={"the log": log_job},
            )
            self.member = lifecycle.member
            self.is_assembled.set()
            await lifecycle.run()

    @property
    def is_watched(self):
        return self.member.is_arbiter or bool(self._beacon.watchers)

    def crash(self):
        self._on_exit(WorkerExit(self.member.seat.number, 0, exit_code=1))

    def kill(self):
        """As SIGKILL does: its connections close, and it says nothing more."""

        async def silence(*_):
            raise asyncio.CancelledError

        self._store._etcd.call = silence
        self._task.cancel()
        self._store.close()
        self._gang.nodes.remove(self)

    async def start(self, assignment, on_exit):
        self._on_exit = on_exit
        self._gang.started[assignment.restarts] += 1
        if self._gang.started[assignment.restarts] == self._gang.size:
            self._gang.changed.notify()
        return self

    async def until_node_fails(self, seat):
        await forever()

    async def diagnose(self, worker_exit, seat):
        return Fault(kind="crash", agent=seat.agent, node=seat.node, seat=seat.number)

    async def succeed(self, *_, **__):
        return 1

    def diagnose_node(self, seat):
        return None

    async def read(self):
        await forever()  # Each agent polls its own probes, which is no load on etcd.

    def begin_round(self):
        return {}

    transports = begin_round

    def uncaught(self, rank):
        return None

    def has_trained(self):
        return True

    stop = park = wait_for_leftovers = stop_parked = reserve = serve = retire = succeed


class Gang:
    def __init__(self, endpoint, size):
        self.settings = etcd_settings(endpoint, uuid.uuid4().hex, Conf(read_timeout=60))
        self.size = size
        self.nodes, self.started, self.changed = [], Counter(), Condition()
        self.restarts = 0

    async def fill(self, spares):
        while lacking := self.size + spares - len(self.nodes):
            new = [Node(self) for _ in range(min(lacking, 64))]
            self.nodes += new
            for node in new:
                await node.is_assembled.wait()
                await node.member.changed.until(lambda: node.member.record.ready_for)  # noqa: B023
                await node.member.flush()
        await self._formed()
        await asyncio.sleep(1)  # for the arbiter's housekeeping
        while not all(node.is_watched for node in self.nodes):
            await asyncio.sleep(0.2)

    async def recover(self, fault, nodes):
        """Return the seconds until every seat has started again, and the traffic per seat."""
        traffic.clear()
        began = now()
        for node in nodes:
            fault(node)
        self.restarts += 1
        await self._formed()
        return (
            now() - began,
            traffic["requests"] / self.size,
            traffic["bytes of requests"] / self.size,
        )

    async def changed_arbiter(self):
        while not any(node.member.is_arbiter for node in self.nodes):
            await asyncio.sleep(0.2)

    def seated(self, count):
        others = [n for n in self.nodes if n.member.seat and not n.member.is_arbiter]
        return random.sample(others, count)

    async def _formed(self):
        assert await within(
            120, self.changed.until(lambda: self.started[self.restarts] == self.size)
        )


async def one_size(etcd, size, runs):
    gang, many = Gang(etcd.endpoint, size), round(size / 20)
    server = psutil.Process(etcd.process.pid)
    faults = {
        "worker": (Node.crash, lambda: gang.seated(1)),
        "node": (Node.kill, lambda: gang.seated(1)),
        "many": (Node.kill, lambda: gang.seated(many)),
        "arbiter": (Node.kill, lambda: [n for n in gang.nodes if n.member.is_arbiter]),
    }
    found = {name: [] for name in faults}
    for _ in range(runs):
        for name, (fault, choose) in faults.items():
            await gang.fill(many)
            while not (hit := choose())[0].member.seat:  # A spare is the arbiter.
                hit[0].kill()
                await gang.changed_arbiter()
                await gang.fill(many)
            cpu = sum(server.cpu_times()[:2])
            figures = await gang.recover(fault, hit)
            found[name].append((*figures, (sum(server.cpu_times()[:2]) - cpu) / size))
            print(size, name, [round(figure, 4) for figure in found[name][-1]], flush=True)
    await gang.fill(many)
    cpu = sum(server.cpu_times()[:2])
    await asyncio.sleep(10)
    idle = (sum(server.cpu_times()[:2]) - cpu) / 10
    memory = server.memory_info().rss
    assert max(gang.started) == gang.restarts, "one loss was several restarts"
    nodes = list(gang.nodes)
    for node in nodes:
        node.kill()
    await asyncio.wait([node._task for node in nodes])
    medians = {
        name: [median(column) for column in zip(*rows, strict=True)] for name, rows in found.items()
    }
    _, requests, sent, etcd_cpu = medians["node"]
    return (
        f"{size:,}",
        *(f"{figures[0]:.2f} s" for figures in medians.values()),
        f"{requests:.1f} requests, {sent / 1000:.1f} kB, {1000 * etcd_cpu:.1f} ms of CPU",
        f"{idle:.2f} cores, {memory / 2**20:.0f} MiB",
    )


def measure(folder, etcd, runs):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    logging.disable(logging.WARNING)
    gateway._Connection = Counting
    yield (
        *("Seats", "One worker fails", "One node lost", "5% of nodes lost", "Arbiter lost"),
        *("Load on etcd per agent, for one lost node", "etcd between restarts"),
    )
    gc.disable()  # One heap for thousands of agents would be collected in pauses that none has.
    for size in SIZES:
        yield asyncio.run(one_size(etcd, size, runs))
    gc.enable()

    yield (
        "32, with torchrun's c10d rendezvous",
        f"{c10d.seconds(32, runs):.2f} s",
        *["not run"] * 3,
        "n/a",
        "n/a",
    )
