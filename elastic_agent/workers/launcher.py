"""Starts the workers that a `WorkerSpec` describes, as real processes."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing import LogsSpecs

from elastic_agent.boot._resilient_store import VARIABLE as STOCK_STORE
from elastic_agent.process import KILL_TIMEOUT
from elastic_agent.process.kept_process import Program
from elastic_agent.process.threads import in_thread
from elastic_agent.workers import Assignment, WorkerExit, environment, events, numa, watchdog
from elastic_agent.workers.entrypoint import Entrypoint
from elastic_agent.workers.logs import Logs
from elastic_agent.workers.warm.warmer import Warmer
from elastic_agent.workers.worker_set import Plan, SharedOptions, WorkerSet


class ProcessLauncher:
    def __init__(
        self,
        spec: WorkerSpec,
        logs_specs: LogsSpecs,
        *,
        start_method: str = "spawn",
        log_line_prefix_template: str | None = None,
        kill_timeout: float = KILL_TIMEOUT,
        warmer: Warmer | None = None,
        stock_store: tuple[str, int] | None = None,
    ) -> None:
        """Raise `UsageError` if these workers could never be started.

        A callable always runs in a new interpreter: `start_method` only sets the default for its
        own use of `multiprocessing`. We stop waiting for a process `kill_timeout` seconds after
        SIGKILL. A script that connects to a store at `stock_store` is sent to the round's store.
        """
        environment.own_devices(spec)
        self.return_values: dict[int, Any] = {}  # by rank, from the last round
        self._spec = spec
        self._entrypoint = Entrypoint(spec, start_method)
        self._logs = Logs(spec, logs_specs, log_line_prefix_template)
        self.tracebacks = self._logs.tracebacks
        self._kill_timeout = kill_timeout
        self._warmer = warmer
        # The boot hooks in a worker read these variables, and remove them.
        self._hook_variables = dict(warmer.variables) if warmer else {}
        if stock_store:
            self._hook_variables[STOCK_STORE] = "{} {}".format(*stock_store)
        self._worker_sets: list[WorkerSet] = []

    async def start(
        self,
        assignment: Assignment,
        on_exit: Callable[[WorkerExit], None],
        except_ranks: Collection[int] = (),
    ) -> WorkerSet:
        """Start the seat's workers, other than `except_ranks`.

        `on_exit` is not called before this returns. If this is cancelled, no worker is started.
        """
        self.return_values.clear()
        options = SharedOptions(
            logs=self._logs,
            kill_timeout=self._kill_timeout,
            silence_limit=assignment.silence_limit,
            return_values=self.return_values,
            on_exit=on_exit,
            record_event=partial(events.record, self._spec, assignment),
        )
        resources = ExitStack()
        planning = in_thread(partial(self._plan, assignment, resources, except_ranks))
        try:
            plans = await asyncio.shield(planning)
            if self._warmer and plans:
                programs = [plan.program for plan in plans]
                keepers = await self._warmer.keepers_for(programs, assignment)
                for index, keeper in enumerate(keepers):
                    plans[index] = replace(plans[index], keeper=keeper)
            worker_set = WorkerSet(plans, options, resources)
        except asyncio.CancelledError:
            planning.add_done_callback(lambda _: in_thread(resources.close).cancel())
            raise
        except Exception as error:  # a custom LogsSpecs may raise anything
            reason = f"cannot start the worker: {type(error).__name__}: {error}\n"
            for local_rank in range(self._spec.local_world_size):
                if (
                    rank := environment.rank(self._spec, assignment, local_rank)
                ) not in except_ranks:
                    failure = WorkerExit(rank, local_rank, exit_code=126, stderr=reason)
                    asyncio.get_running_loop().call_soon(on_exit, failure)
            return WorkerSet([], options, resources)
        self._worker_sets = [*(old for old in self._worker_sets if old.workers), worker_set]
        return worker_set

    def variables(self, assignment: Assignment, rank: int) -> dict[str, str]:
        """Return the variables that torchrun sets for one of the seat's ranks."""
        return environment.variables(self._spec, assignment, rank % self._spec.local_world_size)

    def close(self) -> None:
        """Kill what was not stopped, and block until the output is written or has stalled."""
        for worker_set in self._worker_sets:
            worker_set.abandon()
        self._logs.close()

    def _plan(
        self, assignment: Assignment, resources: ExitStack, except_ranks: Collection[int]
    ) -> list[Plan]:
        """Do all the preparation that may block."""
        spec = self._spec
        timer = watchdog.start(assignment.job_id, resources)
        envs = {
            local_rank: environment.variables(spec, assignment, local_rank) | timer
            for local_rank in range(spec.local_world_size)
        }
        plans = []
        all_logs = self._logs.open_round(envs, resources, assignment.shortens_repeats)
        for local_rank, logs in enumerate(all_logs):
            if (rank := environment.rank(spec, assignment, local_rank)) not in except_ranks:
                invocation = self._entrypoint.invocation(local_rank, resources)
                argv, cpus = numa.bind(spec, invocation.argv, local_rank)
                own = {**envs[local_rank], **assignment.env, **self._hook_variables}
                program = Program(argv, environment.complete(own), invocation.fds, cpus)
                plans.append(Plan(rank, local_rank, program, invocation, logs))
        return plans
