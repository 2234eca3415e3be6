"""The provider `slurm`: for each node to replace, a one-node job whose agent joins as a spare."""

import logging
import math
import os
import re
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence, Set

from elastic_agent.platforms.slurm import commands
from elastic_agent.platforms.slurm.commands import JobState
from elastic_agent.platforms.slurm.step import HELPER_ID, HELPER_PEER, INHERITED, JobStep
from rendezvous.errors import ProviderError
from rendezvous.records.nodes import Request
from rendezvous.settings import JoinRequest
from rendezvous.util.text import abridged

log = logging.getLogger(__name__)

# Variables that describe this task or node. SBATCH_ ones would repeat the parent's options.
_NOT_PASSED_ON = re.compile(
    r"SLURM_(?!CONF)|SLURMD_|SRUN_|SBATCH_|PMIX?_|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
# The squeue fields that a helper copies from its parent, with the sbatch option for each.
_COPIED = {
    "Partition": "partition",
    "Account": "account",
    "QOS": "qos",
    "Reservation": "reservation",
    "Feature": "constraint",
}


class HelperJobs:
    def __init__(self, step: JobStep, environ: Mapping[str, str], request: JoinRequest) -> None:
        self._step, self._environ, self._own_address = step, environ, request.own_address
        # A submission continues in its thread even if the arbiter's task is cancelled.
        self._submitting = threading.Lock()
        self._is_closed = self._has_submitted = False

    def submit(self, request: Request, avoided: Sequence[str]) -> None:
        with self._submitting:
            if not self._is_closed:
                self._has_submitted = True
                self._submit(request, avoided)

    def give_back(self, nodes: Set[str]) -> None:
        """Shrink the allocation by these nodes, except the batch host, which Slurm never frees."""
        job = self._step.reference
        state = commands.job_state(job)
        held = commands.node_names(state.node_list)
        bad = [node for node in held if node in nodes and node != state.batch_host]
        if bad and state.is_running and state.batch_host in held:
            rest = ",".join(node for node in held if node not in bad)
            log.info("giving %s back to Slurm.", abridged(bad))
            with tempfile.TemporaryDirectory() as folder:  # for the scripts that scontrol may write
                commands.run("scontrol", "update", f"JobId={job}", f"NodeList={rest}", cwd=folder)

    def close(self, *, is_arbiter: bool, timeout: float) -> None:
        """Stop submitting. Cancel the helpers if this agent is the arbiter or has submitted any.

        Helpers that have joined know the verdict, and get `timeout` seconds to exit with its code.
        """
        self._is_closed = True
        with self._submitting:
            if not (is_arbiter or self._has_submitted):
                return
        if timeout and self._other_helpers():
            time.sleep(timeout)
        if left := self._other_helpers():
            commands.run("scancel", *left)

    def _other_helpers(self) -> list[str]:
        prefix, jobs = _name_prefix(self._step), commands.own_jobs()
        return [job for job in jobs if jobs[job].startswith(prefix) and job != self._step.helper_id]

    def _submit(self, request: Request, avoided: Sequence[str]) -> None:
        step, name = self._step, _name_prefix(self._step) + request.agent
        if (parent := running_parent(step)) is None or name in commands.own_jobs().values():
            return
        exclude = self._exclude(parent, avoided)
        options = {"job-name": name, **self._resources(parent), "exclude": exclude}
        output = os.path.join(step.folder.replace("%", "%%"), f"slurm-{step.job}-%N.out")
        is_exclusive = commands.job_fields(step.reference, "OverSubscribe") == ["NO"]
        submitted = commands.run(
            *("sbatch", "--parsable", "--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL"),
            "--open-mode=append",
            f"--output={output}",
            *(f"--{option}={value}" for option, value in options.items() if value),
            *(["--exclusive"] if is_exclusive else []),
            stdin=self._script(),
            environ={k: v for k, v in self._environ.items() if not _NOT_PASSED_ON.match(k)},
        )
        replaced = request.node or "a lost agent"
        log.info("helper job %s is submitted, in place of %s.", submitted.strip(), replaced)

    def _resources(self, parent: JobState) -> dict[str, str]:
        """Return sbatch options that ask for the same resources as this agent has."""
        *values, per_node = commands.job_fields(self._step.reference, *_COPIED, "tres-per-node")
        options = dict(zip(_COPIED.values(), values, strict=True))
        options["gres"] = re.sub(r"gres[:/]", "", per_node)
        options["gpus-per-node"] = "" if per_node else self._environ.get("SLURM_GPUS_ON_NODE", "")
        options["cpus-per-task"] = self._environ.get("SLURM_CPUS_ON_NODE", "")
        options["mem"] = self._environ.get("SLURM_MEM_PER_NODE", "")
        if not options["mem"]:
            options["mem-per-cpu"] = self._environ.get("SLURM_MEM_PER_CPU", "")
        # Slurm takes 0 for no limit.
        options["time"] = "0" if math.isinf(left := parent.time_left) else str(int(left // 60) + 1)
        return options

    def _exclude(self, parent: JobState, avoided: Sequence[str]) -> str:
        """Return the `--exclude` list. Slurm refuses unknown names, such as another cluster's."""
        nodes = {*commands.excluded_nodes(self._step.reference), *avoided}
        nodes.update(commands.node_names(parent.node_list))
        return ",".join(sorted(nodes & commands.node_addresses().keys()))

    def _script(self) -> str:
        variables = {name: self._environ[name] for name in INHERITED if name in self._environ}
        variables[HELPER_PEER] = self._own_address()
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        command = shlex.join([sys.executable, *sys.orig_argv[1:]])
        return f'#!/bin/sh\nexport {HELPER_ID}="$SLURM_JOB_ID"\nexport {exports}\nexec {command}\n'


def running_parent(step: JobStep) -> JobState | None:
    """The job's state, or None if the step has ended, or the job has been requeued since."""
    try:
        state = commands.job_state(step.reference)
    except ProviderError:
        if step.reference in commands.own_jobs():
            raise
        return None  # Slurm forgets a job some minutes after its end.
    is_same = state.is_running and state.requeues == step.requeues
    return state if is_same and step.number in commands.steps(step.reference) else None


def _name_prefix(step: JobStep) -> str:
    return f"resilient-helper-{step.job}.{step.number}.{step.requeues}-"
