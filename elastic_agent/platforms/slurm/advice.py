"""Checks a Slurm job for what recovery needs. Each problem comes with its fix."""

import os
import re
from collections.abc import Iterator, Mapping

from elastic_agent.platforms.slurm import commands
from elastic_agent.platforms.slurm.step import JobStep
from elastic_agent.process.sinks import is_pipe
from rendezvous.util.text import counted

_NO_KILL = r"\s(--no-kill|-k)(?!\S)"


def on_this_task(step: JobStep, environ: Mapping[str, str], workers: int) -> Iterator[str]:
    if step.nodes > 1 and is_pipe(1):
        yield (
            "all output goes through srun, and is lost or held up if the batch host is. Give srun "
            "--output=slurm-%j-%N.out."
        )
    cpus = len(os.sched_getaffinity(0))
    cpus = min(cpus, int(environ.get("SLURM_CPUS_ON_NODE", cpus)))
    if cpus <= workers:
        yield (
            f"the agent and {counted(workers, 'worker')} share {counted(cpus, 'CPU')}. Give both "
            f"sbatch and srun --cpus-per-task={workers + 1} or more."
        )


def on_the_job(step: JobStep, environ: Mapping[str, str], *, is_managed: bool) -> Iterator[str]:
    """Read the batch script too, as Slurm does not show --no-kill. Raises `ProviderError`."""
    state = commands.job_state(step.reference)
    if is_managed and not state.may_be_requeued:
        yield (
            "this job cannot be requeued, so it ends at its time limit, or when no spare is left. "
            "Submit it with sbatch, and with `#SBATCH --requeue`."
        )
    if state.is_batch and step.nodes > 1:
        script = commands.run("scontrol", "write", "batch_script", step.job, "-")
        yield from on_the_script(script, environ, commands.settings())


def on_the_script(
    script: str, environ: Mapping[str, str], settings: Mapping[str, str]
) -> Iterator[str]:
    directives = " ".join(re.findall(r"^#SBATCH.*", script, re.MULTILINE))
    code = re.sub(r"(^|\s)#.*", "", script, flags=re.MULTILINE)
    if not (re.search(_NO_KILL, directives) or "SBATCH_NO_KILL" in environ):
        yield (
            "the batch script has no `#SBATCH --no-kill`. Unless sbatch was given that, the loss "
            "of one node ends the whole allocation."
        )
    if not (re.search(_NO_KILL, code) or "SLURM_NO_KILL" in environ):
        yield "srun has no --no-kill, so the loss of one node ends every agent. It needs its own."
    if settings.get("KillOnBadExit", "0") != "0" and not re.search(r"(-K|bad-exit=)0", code):
        yield "here srun ends every agent when one fails. Give it --kill-on-bad-exit=0."
    if settings.get("WaitTime", "0") != "0" and not re.search(r"(-W ?|--wait[= ])0", code):
        yield "here srun ends every agent soon after one has exited. Give it --wait=0."
