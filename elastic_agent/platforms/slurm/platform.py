"""Slurm's answers to the questions of `Platform`."""

import contextlib
import logging
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

from elastic_agent.platforms.allocation import Allocation
from elastic_agent.platforms.plain import Platform
from elastic_agent.platforms.slurm import advice, commands, job_key
from elastic_agent.platforms.slurm.allocation import SlurmAllocation
from elastic_agent.platforms.slurm.helpers import HelperJobs, running_parent
from elastic_agent.platforms.slurm.step import HELPER_PEER, JobStep, requeues_in
from elastic_agent.policy.model import RestartPolicy
from rendezvous.arbiter.dispatch import Provider
from rendezvous.errors import ProviderError, UsageError
from rendezvous.job_key import JobKey
from rendezvous.settings import JoinRequest
from rendezvous.util.net import join_host_port

log = logging.getLogger(__name__)

# Jobs may share a node, so each step has a port of its own. `free_port` picks none of these.
ETCD_PORTS = range(10300, 20000)
PORTS_BETWEEN_STEPS = 1009
PEERS = 4
# All agents ask the controller at once, which may be too much for it.
LAUNCH_WAIT = 120.0


class Slurm(Platform):
    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(environ)
        self._step = step = JobStep.read(environ)
        self._is_managed = False  # see `Allocation.is_managed`
        self._helpers: HelperJobs | None = None
        self._first_address: str | None = None  # of the embedded etcd, if it was left to Slurm
        self.queued_as = f"slurm-{environ['SLURM_JOB_ID']}.{environ.get('SLURM_STEP_ID', 'batch')}"
        self.requeues = requeues_in(environ)
        self.submission = f"{self.queued_as}.{self.requeues}"
        self.is_helper = bool(step and step.helper_id)
        # Outside a step it is a batch script or a shell that starts the agent, and not Slurm.
        self.starter = (step.helper_id or f"task {step.task}") if step else None
        self.code_folder = step.folder if step else None
        # Nothing re-creates an agent under Slurm, and srun may end the whole step when one exits.
        self.idles_when_excluded = not self.is_helper
        if step and step.nodes > 1:
            self.fallback_output = os.path.join(step.folder, f"slurm-{step.job}-{step.node}.out")

    def configure(
        self, policy: Callable[[], RestartPolicy], *, has_auto_size: bool = False
    ) -> None:
        if (step := self._step) is None:
            return
        self.may_start_spares = policy().placement.provider == "slurm"
        self._is_managed = has_auto_size or self.may_start_spares
        if not self._is_managed:
            return
        # Slurm numbers the steps from 0 again after a requeue, so the id lasts.
        self.job_id = self.queued_as.removesuffix(".0")
        if step.tasks != step.nodes:
            raise UsageError(
                f"this step has {step.tasks} tasks on {step.nodes} nodes, and each task is an "
                "agent that starts all of a node's workers. Give srun --ntasks-per-node=1."
            )
        if self.may_start_spares and any(r.action == "recreate_all" for r in policy().rules):
            raise UsageError(
                "the policy's action recreate_all ends every agent, and helper jobs end with the "
                "agents of their parent. Use restart, or another provider."
            )
        if step.task == 0:
            with contextlib.suppress(OSError):  # An earlier allocation may have left it.
                os.remove(step.success_file)
        with contextlib.suppress(ProviderError):
            if self.is_helper and running_parent(step) is None:
                raise UsageError(f"job {step.job} has ended, so this helper job is not needed.")

    def auto_size(self) -> int:
        return self._step.nodes if self._step else super().auto_size()

    def etcd_address(self, size: int) -> tuple[str, int] | None:
        if not (self._step and (self.may_start_spares or (size > 1 and self._step.nodes > 1))):
            return None
        self._first_address = self._addresses[0]
        index = int(self._step.job) + PORTS_BETWEEN_STEPS * int(self._step.number)
        return self._first_address, ETCD_PORTS[index % len(ETCD_PORTS)]

    def job_key(self, *, is_needed: bool) -> JobKey | None:
        # The batch script may start one agent itself, outside any step, and the others with srun.
        folder = self._environ.get("SLURM_SUBMIT_DIR")
        key = job_key.read_or_make(folder) if folder else None
        return key or super().job_key(is_needed=is_needed)

    def node_name(self, given: str | None) -> str:
        if not (self._step and self._is_managed):
            return super().node_name(given)
        if given not in (None, self._step.node):
            raise UsageError(
                f"Slurm calls this node {self._step.node}, and must be told of it by that name. "
                "Leave out --node-name and PET_NODE_NAME."
            )
        return self._step.node

    def is_this_host(self, host: str) -> bool:
        if self._step and host == self._first_address:
            return self._step.node == self._first_nodes[0]
        return super().is_this_host(host)

    def peer_names(self, first: str) -> list[str]:
        names = self._addresses[1:] if first == self._first_address else []
        return [self._environ[HELPER_PEER], *names] if self.is_helper else names

    def provider(self, policy: RestartPolicy, request: JoinRequest) -> Provider | None:
        return self._helper_jobs(policy, request) or super().provider(policy, request)

    def allocation(self, request: JoinRequest, policy: RestartPolicy) -> Allocation | None:
        # With a submission of the user's, the gang may be made of several Slurm jobs.
        is_one_job = request.settings.submission == self.submission
        if not (self._step and (self._is_managed or is_one_job)):
            return None
        helpers = self._helper_jobs(policy, request)
        return SlurmAllocation(
            self._step, request.size, policy, helpers, is_managed=self._is_managed
        )

    def launch_advice(self, request: JoinRequest, workers: int) -> Iterable[str]:
        """It is the same for every task, so only the first gives it."""
        step, settings = self._step, request.settings
        if step is None or step.task != 0:
            return
        if not (settings.endpoints or self._is_managed):
            if step.tasks > 1:
                yield advice.on_separate_jobs(step)
            return
        if self._first_address:
            endpoints = ",".join(
                join_host_port(*one) for one in dict.fromkeys(settings.all_endpoints)
            )
            flags = ["--rdzv-endpoint", endpoints, "--rdzv-id", settings.job_id]
            log.info("to see this job, run `resilient status %s`.", shlex.join(flags))
        yield from advice.on_this_task(step, self._environ, workers)
        with contextlib.suppress(ProviderError):
            yield from advice.on_the_job(step, self._environ, is_managed=self._is_managed)

    def _helper_jobs(self, policy: RestartPolicy, request: JoinRequest) -> HelperJobs | None:
        if self._step and self._helpers is None and self.provider_name(policy) == "slurm":
            if not request.settings.endpoints:
                raise UsageError(
                    "the policy's provider is slurm, and a helper job could not reach this job, "
                    "which has no etcd. Leave out --standalone, or write 'provider: auto'."
                )
            self._helpers = HelperJobs(self._step, self._environ, request)
        return self._helpers

    @cached_property
    def _first_nodes(self) -> list[str]:
        assert self._step
        return commands.node_names(self._step.node_list)[: 1 + PEERS]

    @cached_property
    def _addresses(self) -> list[str]:
        """Slurm's name for a node need not be one that resolves."""
        try:
            nodes = f"--nodes={','.join(self._first_nodes)}"
            addresses = commands.retried(partial(commands.node_addresses, nodes), LAUNCH_WAIT)
        except ProviderError as error:
            raise UsageError(
                f"cannot find the step's first node, where the job's etcd starts: {error}. Put "
                "Slurm's commands on PATH, or pass --rdzv-endpoint FIRST_NODE:PORT."
            ) from None
        return [addresses.get(node, node) for node in self._first_nodes]
