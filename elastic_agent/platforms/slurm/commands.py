"""Slurm's commands, and what they print. Each function blocks, and may raise `ProviderError`."""

import logging
import math
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import tenacity

from rendezvous.errors import ProviderError
from rendezvous.util.text import duration, printable

log = logging.getLogger(__name__)

T = TypeVar("T")

COMMAND_LIMIT = 20.0
# Users set these to filter and format what the commands print for them.
_DISPLAY_VARIABLES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_SEPARATOR = "\t"
_TIME = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


@dataclass(frozen=True)
class JobState:
    is_running: bool
    requeues: int
    is_being_preempted: bool
    time_left: float
    time_limit: float
    is_batch: bool
    may_be_requeued: bool
    batch_host: str
    node_list: str


def run(
    *argv: str, stdin: str = "", environ: Mapping[str, str] = os.environ, cwd: str | None = None
) -> str:
    env = {k: v for k, v in environ.items() if not k.startswith(_DISPLAY_VARIABLES)}
    try:
        ended = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            errors="surrogateescape",
            env=env,
            cwd=cwd,
            timeout=COMMAND_LIMIT,
            check=False,
        )
    except OSError as error:
        raise ProviderError(f"cannot run {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ProviderError(f"{argv[0]} did not finish within {duration(COMMAND_LIMIT)}") from None
    if ended.returncode:
        said = ended.stderr.strip().rpartition("\n")[2] or f"exit code {ended.returncode}"
        raise ProviderError(f"{argv[0]} has failed: {printable(said)}")
    return ended.stdout


def retried(call: Callable[[], T], seconds: float) -> T:
    def say(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("%s. Trying for up to %s.", state.outcome.exception(), duration(seconds))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ProviderError),
        wait=tenacity.wait_exponential(multiplier=0.25, max=5),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=say,
        reraise=True,
    )(call)


def job_fields(job: str, *names: str) -> list[str]:
    """Return squeue's fields by their long names. One that is not set is empty."""
    layout = ",".join(f"{name}:{_SEPARATOR}" for name in names)
    values = _squeue_job(job, f"--Format={layout}").split(_SEPARATOR)[: len(names)]
    if len(values) < len(names):
        raise ProviderError(f"squeue does not list job {job}")
    return ["" if value in ("(null)", "N/A", "n/a") else value for value in values]


def job_state(job: str) -> JobState:
    state, requeues, preempted, left, limit, batch, requeue, host, nodes = job_fields(
        job,
        *("State", "RestartCnt", "PreemptTime", "TimeLeft", "TimeLimit"),
        *("BatchFlag", "Requeue", "BatchHost", "NodeList"),
    )
    return JobState(
        is_running=state in ("RUNNING", "RESIZING", "SIGNALING", "SUSPENDED", "STOPPED"),
        requeues=int(requeues),
        is_being_preempted=preempted not in ("", "NOT_SET", "None"),
        time_left=seconds_in(left),
        time_limit=seconds_in(limit),
        is_batch=batch != "0",
        may_be_requeued=batch != "0" and requeue != "0",
        batch_host=host,
        node_list=nodes,
    )


def excluded_nodes(job: str) -> list[str]:
    """Return the nodes in the job's `--exclude`."""
    return node_names(_squeue_job(job, "--format=%x").strip())


def output_patterns(job: str) -> list[str]:
    """The batch script's stdout and stderr. Slurm fills in only some of a pattern's fields."""
    return re.findall(r"^ *Std(?:Out|Err)=(.+)", run("scontrol", "show", "job", job), re.MULTILINE)


def steps(job: str) -> set[str]:
    """Return the numbers of the job's running steps, without Slurm's own, such as `batch`."""
    listed = run("squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i").split()
    return {number for step in listed if (number := step.rpartition(".")[2]).isdecimal()}


def own_jobs() -> dict[str, str]:
    """The names of this user's jobs that have not ended, by id."""
    listed = run("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %j")
    return _pairs(listed)


def own_job_folders() -> set[str]:
    """The working folders of this user's jobs that have not ended."""
    listed = run("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%Z")
    return set(listed.splitlines())


def node_names(node_list: str) -> list[str]:
    """Expand `gpu[1-3]`. This asks no server."""
    return run("scontrol", "show", "hostnames", node_list).split() if node_list else []


def node_addresses(*filters: str) -> dict[str, str]:
    return _nodes("%o", *filters)


def drained_nodes() -> dict[str, str]:
    """Return each drained node's reason. The state `fail` means that a node is expected to fail."""
    return _nodes("%E", "--states=drain,fail")


def settings() -> dict[str, str]:
    """The cluster's configuration, with only the first word of each value."""
    return dict(re.findall(r"^(\w+) *= (\S+)", run("scontrol", "show", "config"), re.MULTILINE))


def seconds_in(time: str) -> float:
    """Parse a duration. Slurm prints the time left as INVALID once it has run out."""
    if match := _TIME.fullmatch(time):
        days, hours, minutes, seconds = map(int, match.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return 0 if time == "INVALID" else math.inf


def _squeue_job(job: str, layout: str) -> str:
    return run("squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", layout)


def _nodes(field: str, *filters: str) -> dict[str, str]:
    return _pairs(run("sinfo", "--noheader", "--all", "--Node", f"--format=%N {field}", *filters))


def _pairs(lines: str) -> dict[str, str]:
    return {key: printable(rest) for key, _, rest in (x.partition(" ") for x in lines.splitlines())}
