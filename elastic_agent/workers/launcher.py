"""Workers as real processes, started afresh in every round."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing import LogsSpecs

from elastic_agent.workers import Assignment, Ending, Workers, environment, events, numa, watchdog
from elastic_agent.workers.custody import KILL_TIMEOUT, Program
from elastic_agent.workers.entrypoint import Entrypoint
from elastic_agent.workers.logs import Logs
from elastic_agent.workers.running import FalseStart, Plan, RunningWorkers
from elastic_agent.workers.threads import in_thread


class ProcessLauncher:
    """Starts the workers that `spec` describes, for one round at a time."""

    def __init__(
        self,
        spec: WorkerSpec,
        logs_specs: LogsSpecs,
        *,
        start_method: str = "spawn",
        log_line_prefix_template: str | None = None,
        kill_timeout: float = KILL_TIMEOUT,
    ) -> None:
        """Raise `UsageError` if these workers could never be started.

        A callable always runs in a new interpreter: `start_method` is only the default of its own
        `multiprocessing`. A process that outlives SIGKILL by `kill_timeout` seconds is given up.
        """
        environment.own_devices(spec)
        self.return_values: dict[int, Any] = {}  # by rank, of those that finished the last round
        self._spec = spec
        self._entrypoint = Entrypoint(spec, start_method)
        self._logs = Logs(spec, logs_specs, log_line_prefix_template)
        self._kill_timeout = kill_timeout
        self._workers: RunningWorkers | None = None

    async def start(self, assignment: Assignment, on_ending: Callable[[Ending], None]) -> Workers:
        """`on_ending` is not called before this returns. If it is cancelled, nothing runs."""
        self.return_values = {}
        resources = ExitStack()
        planning = in_thread(partial(self._plan, assignment, resources))
        try:
            plans = await asyncio.shield(planning)
            record_event = partial(events.record, self._spec, assignment)
            self._workers = RunningWorkers(
                plans,
                resources,
                self._logs,
                self._kill_timeout,
                assignment.silence_limit,
                on_ending,
                record_event,
            )
        except asyncio.CancelledError:
            planning.add_done_callback(lambda _: in_thread(resources.close).cancel())
            raise
        except Exception as error:  # a custom LogsSpecs may raise anything
            return FalseStart(self._refusals(assignment, error), resources, on_ending)
        self.return_values = self._workers.return_values
        return self._workers

    def close(self) -> None:
        """Kill what was not stopped, and block until the output is written or has stalled."""
        if self._workers:
            self._workers.abandon()
        self._logs.close()

    def _plan(self, assignment: Assignment, resources: ExitStack) -> list[Plan]:
        """Do all the preparation that may block."""
        spec = self._spec
        timer = watchdog.start(assignment.job_id, resources)
        envs = {
            local_rank: environment.variables(spec, assignment, local_rank) | timer
            for local_rank in range(spec.local_world_size)
        }
        plans = []
        for local_rank, logs in enumerate(self._logs.open_round(envs, resources)):
            invocation = self._entrypoint.invocation(local_rank, resources)
            argv, cpus = numa.bind(spec, invocation.argv, local_rank)
            env = environment.complete({**envs[local_rank], **assignment.env})
            program = Program(argv, env, invocation.fds, cpus)
            rank = environment.rank(spec, assignment, local_rank)
            plans.append(Plan(rank, program, invocation, logs))
        return plans

    def _refusals(self, assignment: Assignment, error: Exception) -> list[Ending]:
        reason = f"cannot start the worker: {type(error).__name__}: {error}\n"
        return [
            Ending(environment.rank(self._spec, assignment, i), i, exit_code=126, stderr=reason)
            for i in range(self._spec.local_world_size)
        ]
