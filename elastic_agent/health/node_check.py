"""Examines this node for the agent: why a worker exited, and whether the node is healthy."""

import asyncio
import os
import threading

import torch

from elastic_agent.diagnosis.diagnose import diagnose, diagnose_node
from elastic_agent.health.gpu_addresses import visible_gpu_addresses
from elastic_agent.health.kernel_log import KernelLog
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.process.command import run_command
from elastic_agent.workers import WorkerExit
from rendezvous.records.agents import Seat
from rendezvous.records.faults import Fault

KERNEL_LOG_POLL = 0.5
_NVIDIA_DRIVER = "/proc/driver/nvidia"


class LocalNodeChecker:
    def __init__(self, policy: RestartPolicy) -> None:
        self._policy = policy
        self._kernel = KernelLog()
        # True while the log may have the Xids of other jobs' GPUs, which must not end a round.
        self._may_see_other_gpus = os.path.exists(_NVIDIA_DRIVER)
        self.visible_gpus = 0
        if self._kernel.is_readable and torch.version.cuda:
            # List the GPUs before any fault, because one that has fallen off the bus is not listed.
            threading.Thread(target=self._find_gpus, name="resilient-gpus", daemon=True).start()

    def begin_round(self) -> None:
        self._kernel.mark()

    async def diagnose(self, worker: WorkerExit, seat: Seat) -> Fault | None:
        evidence = worker, self._kernel.lines(), self._policy
        return await asyncio.to_thread(
            diagnose, *evidence, agent=seat.agent, node=seat.node, seat=seat.number
        )

    def diagnose_node(self, seat: Seat) -> Fault | None:
        lines = self._kernel.lines()
        return diagnose_node(lines, agent=seat.agent, node=seat.node, seat=seat.number)

    async def until_node_fails(self, seat: Seat) -> Fault:
        while self._may_see_other_gpus or not (fault := self.diagnose_node(seat)):
            await asyncio.sleep(KERNEL_LOG_POLL)
        return fault

    async def check_health(self) -> str | None:
        policy = self._policy
        problem = await run_command(policy.health_check, limit=policy.timeouts.health_check)
        return problem and f"its health check {problem}"

    def close(self) -> None:
        self._kernel.close()

    def _find_gpus(self) -> None:
        if addresses := visible_gpu_addresses():
            self._kernel.limit_to(addresses)
            self._may_see_other_gpus, self.visible_gpus = False, len(addresses)
