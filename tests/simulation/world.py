"""Agents with make-believe workers, and the promises, which are checked as things happen."""

import asyncio
import itertools
import math
import time
from dataclasses import replace

from elastic_agent.agent.assembly import assemble
from elastic_agent.client.history import history
from elastic_agent.client.views import View
from elastic_agent.diagnosis.diagnose import diagnose, diagnose_node
from elastic_agent.monitor.readings import Reading, Transport
from elastic_agent.monitor.usage import ProcessUsage, Usage
from elastic_agent.platforms.plain import Platform
from elastic_agent.policy.model import summary
from elastic_agent.workers import WorkerExit
from rendezvous.arbiter.roster import Roster
from rendezvous.core.store_loss import is_behind
from rendezvous.core.writes import changes_for
from rendezvous.errors import ExcludedError, UsageError
from rendezvous.participant import Connections
from rendezvous.records.job import Job
from rendezvous.records.spec import JobSpec, Task
from rendezvous.settings import JoinRequest, Settings
from rendezvous.util.aio import Condition, forever, now
from tests.simulation.code import Code, Disk
from tests.simulation.flaws import Flaws
from tests.simulation.network import Etcd, Link

SETTINGS = Settings("job", endpoints=(("simulated", 0),), connect_timeout=1e9)
KEYS = SETTINGS.keys


class SimulatedPlatform(Platform):
    """Its provider, if the world has one, only notes what it is asked for."""

    def __init__(self, world):
        super().__init__({})
        self.world = world

    def provider_name(self, policy):
        return "command" if self.world.has_provider else "spares"

    async def avoid(self, nodes):
        await self.world.avoid(nodes)

    async def fulfil(self, job, request):
        self.world.requests.append(request)


class Worker:
    """One seat's only worker."""

    reached = 0
    is_unkillable = False
    # What a worker that `is_stuck` does: "works", "sleeps" or "is stopped", and where.
    meanwhile, place = "works", "train"
    takes_to_die = 0  # after SIGKILL

    def __init__(self, process, assignment, on_exit):
        self.process, self.assignment, self._on_exit = process, assignment, on_exit
        self.round, self.rank = assignment.restarts + 1, assignment.seat
        self.run, self.master = process.member.job.run, assignment.master
        self.is_alive, self.has_finished, self.is_stuck = True, False, False
        self.collectives = 0
        self.version = process.member.job.code.current.round
        self.script, self.rules = assignment.env["script"], assignment.resume_rules

    def end(self, **how):
        if self.is_alive:
            self.is_alive = False
            worker_exit = WorkerExit(self.rank, 0, **how)
            self.has_finished = how == {"exit_code": 0}
            self._on_exit(worker_exit)

    async def stop(self, number, grace, save_grace=0):
        random = self.process.world.random
        await asyncio.sleep(min(grace, random.expovariate(3)) + self.takes_to_die)
        self.end(stopped=True, **random.choice([{"signal": number}, {"exit_code": 0}]))
        return not self.is_unkillable

    @property
    def keepers(self):
        return {self.rank: self.rank} if self.is_alive else {}

    async def park(self, seconds):
        pass

    async def wait_for_leftovers(self, seconds):
        pass

    async def save(self, rank, name, text):
        return None


class Process:
    """An agent's process, and also its launcher, round store, checker, probes and network."""

    has_unkillable_survivor = False
    health_check_takes = 0.1
    visible_gpus = 1

    def __init__(self, world, node, arguments=None, starter=None):
        self.world, self.node = world, node
        self.arguments, self.starter = arguments or {}, starter
        self.worker = self.result = None
        self.is_alive = self.is_reachable = True
        self.disturbed_at = -math.inf  # when it was last out of touch
        self._connect()
        self._begin_life()
        self.task = asyncio.create_task(self._live())

    def _connect(self):
        self.link = Link(self.world.etcd, self.world.random, self.world.trouble)

    def _arrival(self):
        request = JoinRequest(
            self.world.settings,
            self.world.size,
            self.node,
            self.id,
            starter=self.starter or self.id,
            handle=self.id,
        )
        return request, Connections(self.id, store=self.link, beacon=self)

    def _begin_life(self):
        world = self.world
        self.id = f"agent{next(world.numbers)}"
        self.memory = world.training and world.training.memory_for(self)
        self._lifecycle = assemble(
            *self._arrival(),
            task=Task(role="r", script="s"),
            spec=JobSpec(
                size=world.size,
                workers_per_seat=1,
                submission="one",
                command=str(self.arguments),
                requeues=world.requeues,
                policy=summary(world.policy),
            ),
            arguments=self.arguments,
            code=Code(world.disk, lambda: self.is_alive),
            policy=world.policy,
            launcher=self,
            round_store=self,
            checker=self,
            probes=self,
            snapshots=self.memory,
            network=self,
            platform=world.platform,
            notify=world.notify,
            optional_tasks=world.optional_tasks,
            idles_when_excluded=world.idles_when_excluded,
        )
        self.member, self.agent = self._lifecycle.member, self._lifecycle.agent

    async def _live(self):
        try:
            while (result := await self._lifecycle.run()).rejoins:
                self._begin_life()
            self.result = result
        except ExcludedError:
            pass
        except UsageError as error:
            self.refusal = error
            self.world.require(self.arguments, f"{self.id} was refused: {error}")
        except Exception as error:
            self.world.broken.append(f"{self.id} raised {error!r}")
            raise
        finally:
            self.is_alive = False
            self.world.changed.notify()

    @property
    def is_out_of_touch(self):
        """It was lately cut off or marked dead. Nobody waits for such an agent."""
        return self.disturbed_at > now() - 15

    def kill(self, *, silently):
        self.is_alive, self.is_reachable = False, not silently
        self.link.set_cut(True)
        if self.worker:
            self.worker.is_alive = False
        self.task.cancel()
        self.world.changed.notify()

    async def start(self, assignment, on_exit):
        await asyncio.sleep(self.world.random.expovariate(20))
        worker = Worker(self, assignment, on_exit)
        self.world.check_start(worker)
        self.worker = worker
        if self.world.training:
            self.world.training.on_start(worker)
        return worker

    async def stop_parked(self, unless_in=None):
        is_stuck, self.has_unkillable_survivor = self.has_unkillable_survivor, False
        return not is_stuck

    async def reserve(self):
        return next(self.world.numbers) % 65536

    async def serve(self):
        pass

    retire = serve

    def begin_round(self):
        return {}

    def transports(self):
        return {0: Transport(backend="nccl", variables={})} if self.worker else {}

    async def call(self, partner):
        return await self.world.flaws.test_link(self, partner, has_collective=False)

    async def run_collectives(self, test, backend, partners, transports, keyless_secret):
        tests = (self.world.flaws.test_link(self, p, has_collective=True) for p in partners)
        problems = zip(partners, await asyncio.gather(*tests), strict=True)
        return {partner.agent: problem for partner, problem in problems if problem is not None}

    def uncaught(self, rank):
        return None

    def has_trained(self):
        return bool(self.worker)

    async def diagnose(self, worker_exit, seat):
        return diagnose(
            worker_exit, (), self.world.policy, agent=self.id, node=self.node, seat=seat.number
        )

    def diagnose_node(self, seat):
        lines = self.world.kernel_logs.pop(self.node, ())
        return diagnose_node(lines, agent=self.id, node=self.node, seat=seat.number)

    async def until_node_fails(self, seat):
        await self.world.changed.until(lambda: self.node in self.world.kernel_logs)
        return self.diagnose_node(seat)

    async def check_health(self):
        self.world.health_checks.append(self.node)
        await asyncio.sleep(self.health_check_takes)
        return self.world.sicknesses.get(self.node)

    async def read(self):
        worker, peers = self.worker, self.world.peers_of(self.worker)
        flaws = self.world.flaws
        hangs = any(peer.is_stuck for peer in peers) or flaws.has_bad_link(peers)
        state = "ended" if not worker.is_alive else "outside" if worker.is_stuck else "waiting"
        worker.collectives += not hangs
        counts = {"0": (8 if worker.is_stuck else 9) if hangs else 9 + worker.collectives}
        details = {"stack": "in train", "is_held_up": flaws.is_held_up(worker, peers)}
        details["place"] = worker.place if worker.is_stuck else "all_reduce"
        return [Reading(worker.rank, hangs or now(), True, state, counts, **details)]

    inspect = locate = read

    @property
    def meter(self):
        return self

    async def measure(self, keepers):
        worker = self.worker
        doing = worker.meanwhile if worker.is_stuck else "waits"
        stopped = [worker.rank] if doing == "is stopped" else []
        usage = ProcessUsage(cpu=2.0 * (doing == "works"), worker=worker.rank, stopped=stopped)
        return Usage(dict.fromkeys(keepers, usage))

    def reset(self):
        pass

    async def until_refused(self, endpoint, agent):
        peer = next((p for p in self.world.processes if p.id == agent), None)
        if peer is None or not peer.is_alive:
            await forever()  # There was no handshake.
        await self.world.changed.until(lambda: not peer.is_alive and peer.is_reachable)


class World:
    def __init__(
        self,
        random,
        size,
        policy,
        *,
        trouble=0.0,
        has_provider=False,
        idles_when_excluded=False,
        neighbour=None,
    ):
        """With a `neighbour`, this is a second job on that world's etcd."""
        self.settings = replace(SETTINGS, job_id="other") if neighbour else SETTINGS
        self.keys = self.settings.keys
        self.random, self.size, self.policy = random, size, policy
        self.trouble, self.has_provider = trouble, has_provider
        self.idles_when_excluded, self.optional_tasks = idles_when_excluded, {}
        self.platform, self.training = SimulatedPlatform(self), None
        self.requeues = 0
        self.etcd = neighbour.etcd if neighbour else Etcd()
        self.etcd.observers.append(self._check_record)
        self.numbers = neighbour.numbers if neighbour else itertools.count(1)
        self.changed = Condition()
        self.processes, self.workers = [], []
        self.events, self.requests = [], []
        self.sicknesses = {}  # by node
        self.health_checks = []  # the node of each
        self.kernel_logs = {}
        self.flaws, self.disk = Flaws(self), Disk()
        self.broken = []
        self.job = None  # the furthest that the store has shown
        self.ended_at = None  # on the wall clock
        self.has_lost_data = False  # and its job record has not been put back yet
        self._revision_of_job = None
        self._trials = {}  # by round, the trial with which it began

    def start(self, node, **details):
        self.processes.append(Process(self, node, **details))
        return self.processes[-1]

    @property
    def living(self):
        return [process for process in self.processes if process.is_alive]

    @property
    def running(self):
        return [worker for worker in self.workers if worker.is_alive]

    @property
    def seated(self):
        """The nodes on which workers run, by rank."""
        return [worker.process.node for worker in sorted(self.running, key=lambda w: w.rank)]

    @property
    def excluded(self):
        keys = self.etcd.snapshot()[1]
        return {self.keys.split(key)[1] for key in keys if key.startswith(self.keys.exclusions)}

    def peers_of(self, worker):
        return [w for w in self.workers if (w.run, w.round) == (worker.run, worker.round)]

    async def notify(self, job, event):
        self.events.append(event)

    async def avoid(self, nodes):
        self.nodes_to_avoid = nodes

    async def order(self, decide):
        """Do as `JobClient` does."""
        if (view := await self.view()) and (decision := decide(view.gang)):
            await self.etcd.write(changes_for(self.keys, view.gang, decision, time.time()), {})

    async def view(self, etcd=None):
        roster = Roster(etcd or self.etcd, self.keys)
        await roster.load()
        return (job := roster.one(Job)) and View(self.keys.job_id, job, roster)

    async def history(self, etcd=None):
        """Also checks that every second since the launch is in exactly one class."""
        told = history(await self.view(etcd), time.time())
        has_ended = told["phase"] in ("succeeded", "failed", "stopped")
        end = self.ended_at if has_ended else time.time()
        # A verdict is stored a moment after it was made, and much later if that write is delayed.
        error = end - told["launched"] - sum(told["account"].values())
        self.require(-0.01 < error < (5 if has_ended else 0.01), "the classes do not add up")
        spans = told["timeline"]
        is_ordered = all(a["end"] <= b["start"] for a, b in itertools.pairwise(spans))
        self.require(is_ordered or self.etcd.restarts, "a second is in two classes")
        return told

    async def lose_data(self, snapshot):
        """Put the store back to a snapshot, or empty it."""
        self.has_lost_data = True
        await self.etcd.go_back_to(snapshot)

    def require(self, condition, promise):
        if not condition:
            self.broken.append(f"at {now():.2f} s: {promise}")

    def check_start(self, new):
        peers = self.peers_of(new)
        self.require(new.run == self.job.run, "workers started in a second run")
        self.require(new.rank not in {w.rank for w in peers}, "a rank ran twice in one round")
        self.require(all(w.master == new.master for w in peers), "a round had two stores")
        others = (w for w in self.workers if w not in peers)
        self.require(all(w.master != new.master for w in others), "two rounds had one store")
        alike = (w for w in self.workers if (w.run, w.version) == (new.run, new.version))
        self.require(all(w.script == new.script for w in alike), "a restart deployed an edit")
        before = new.process.worker
        if before and (before.run, before.round) == (new.run, new.round - 1):
            is_kept = before.rank == new.rank or self._is_swapped(new, before)
            self.require(is_kept, "a survivor's rank moved")
        for old in self.running:
            is_zombie = old.process.is_out_of_touch
            self.require(
                old in peers or old.round > new.round or is_zombie, "two rounds overlapped"
            )
        self.workers.append(new)
        self.flaws.on_start(new)

    def _is_swapped(self, new, before):
        """Whether a trial has moved this agent into the suspect's seat, or out of it."""
        trial = self._trials.get(new.round)
        is_moving = trial and trial.stage == "other_node"
        return is_moving and trial.suspect.seat in (new.rank, before.rank)

    def _check_record(self, entries):
        entry = entries.get(self.keys.job)
        if entry is None or entry is self._revision_of_job:
            return
        self._revision_of_job = entry
        job, before = Job.decode(self.keys.job, entry.value), self.job
        if self.has_lost_data:
            if job.run != before.run or is_behind(job, before):
                return  # No agent may act on it, which `check_start` sees to.
            self.has_lost_data = False
        if before and job.spec.requeues > before.spec.requeues:
            self.require(job.run == before.run, "a requeue began another run")
        elif before:
            self.require(job.run == before.run, "one submission had two runs")
            self.require(job.stage >= before.stage, "the job went back")
            self.require(job.round <= before.round + 1, "a round was skipped")
            # An exception that comes again gets its first restart back.
            refund = bool(before.bad_steps.script_error and not job.bad_steps.script_error)
            is_kept = job.counters.budget_used >= before.counters.budget_used - refund
            self.require(is_kept or now() > self.policy.reset_after, "the budget was reset")
            self.require(job.account.launched == before.account.launched, "the account began anew")
            self.require(before.verdict in (None, job.verdict), "the verdict changed")
        account = job.account
        is_whole = math.isclose(account.elapsed, account.until - account.launched, abs_tol=1e-3)
        self.require(is_whole and account.until <= time.time(), "the classes do not add up")
        if job.verdict and not (before and before.verdict):
            self.ended_at = time.time()
            if self.training:
                self.training.check_end(job)
        if job.phase == "running" and not job.data_loss.restoring:
            self._trials.setdefault(job.round, job.bad_steps.trial)
            self._check_seats(job, before, entries)
        if job.phase == "succeeded":
            done = {w.rank for w in self.workers if w.has_finished and w.round == job.round}
            self.require(len(done) == self.size, "the job succeeded with work undone")
        if before is None or job.stage >= before.stage:
            self.job = job
        self.changed.notify()

    def _check_seats(self, job, before, entries):
        seats = [key for key in entries if key.startswith(self.keys.seats)]
        if not job.data_loss.restored or job.stage > before.stage:
            self.require(len(seats) == self.size, "a round ran with an empty seat")
        # After a loss of data, a seat stays empty only if its agent was not there to remember it.
        for worker in self.running:
            if worker.round == job.round and not worker.process.is_out_of_touch:
                self.require(
                    self.keys.seat(worker.process.id) in seats, "a live agent lost its seat"
                )
