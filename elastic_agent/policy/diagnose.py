"""Pure: from how a worker ended to the fault that its agent reports."""

import signal
from collections.abc import Sequence

from elastic_agent.policy import output, patterns, signatures
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.policy.output import Error, Line
from elastic_agent.policy.signatures import Finding
from elastic_agent.workers import Ending
from rendezvous.records import Fault
from rendezvous.text import printable, shortened

MAX_ERROR = 240  # bytes
MAX_DETAIL = 4096  # bytes
_LAST_LINES = 20
_STATE_LOST = "elastic_agent.runtime.state.StateLostError"
# What an uncaught exception leads to, in Python and in C++.
_ERROR_STATUSES = (1, 128 + signal.SIGABRT)


def diagnose(
    ending: Ending,
    kernel_lines: Sequence[str],
    policy: RestartPolicy,
    *,
    agent: str,
    node: str,
    seat: int,
) -> Fault | None:
    """The worker's fault, or None if it finished or was stopped with no error of its own."""
    if ending.finished:
        return None
    if ending.forsaken:
        why = "its agent was frozen, so its workers were killed"
        return Fault(kind="node_lost", agent=agent, node=node, seat=seat, error=why)
    status = 128 + ending.signal if ending.signal else ending.exit_code
    died_of_error = not ending.stopped and status in _ERROR_STATUSES
    stderr, stdout = output.lines_of(ending.stderr), output.lines_of(ending.stdout)
    error, finding = _examine(ending.recorded, stderr, stdout, died_of_error)

    if ending.stopped:
        if not (error and finding) or finding.is_victim:
            return None
        if not (error.is_traceback or finding.is_hardware):
            return None
    elif error and finding and not (died_of_error or error.is_certain or finding.is_hardware):
        # Killed, or gone by its own choice: what it printed last need not be why.
        finding = Finding("ambiguous", "" if finding.is_victim else finding.line)
    if not (finding and finding.is_hardware):
        finding = signatures.find_xid(kernel_lines) or finding
    finding = finding or Finding("ambiguous", "")

    searched = output.joined([*output.lines_of(ending.recorded), *stderr])
    wanted = {rule.when.stderr for rule in policy.rules if rule.when.stderr}
    return Fault(
        kind="hardware" if finding.is_hardware else "crash",
        agent=agent,
        node=node,
        seat=seat,
        rank=ending.rank,
        exit_code=None if ending.stopped else ending.exit_code,
        signal=None if ending.stopped else ending.signal,
        error=shortened(printable(finding.line.strip()), MAX_ERROR, " ... "),
        detail=_detail(error.text if error else output.joined(stderr[-_LAST_LINES:])),
        victim=finding.is_victim,
        timed_out=finding.label == "timed_out",
        user_code=finding.label == "user_code",
        widespread=finding.label == "widespread",
        fatal=finding.line.startswith(_STATE_LOST),
        matches=patterns.matching(wanted, searched),
    )


def is_own_error(traceback: str) -> bool:
    """Whether a lost peer cannot be the reason for it."""
    _, finding = _examine(traceback, (), (), died_of_error=True)
    return finding is None or finding.is_hardware or finding.label == "user_code"


def _examine(
    recorded: str, stderr: Sequence[Line], stdout: Sequence[Line], died_of_error: bool
) -> tuple[Error, Finding] | tuple[None, None]:
    """The error that ended the worker, and what it means."""
    printed = output.last_error(stdout, died_of_error=died_of_error)
    if printed and not (printed.is_traceback or _classify(printed).is_hardware):
        printed = None
    candidates = (
        output.recorded_error(recorded),
        output.last_error(stderr, died_of_error=died_of_error),
        printed,
    )
    examined = [(error, _classify(error)) for error in candidates if error]
    if not examined:
        return None, None
    error, finding = examined[0]
    if finding.label == "user_code":
        return error, finding
    # NCCL logs a broken link, often on stdout, and then raises an error that blames the network.
    if before := signatures.find(error.prelude):
        examined.append((error, before))
    return next((pair for pair in examined if pair[1].is_hardware), examined[0])


def _classify(error: Error) -> Finding:
    everything = [line for message in error.messages for line in message]
    gravest = signatures.find([*everything, *error.aftermath])
    if gravest and gravest.is_hardware:
        return gravest
    # The first exception of a chain is what went wrong. The rest happened while handling it.
    if finding := signatures.find(error.messages[0]):
        return finding
    if not error.is_traceback:
        return Finding("ambiguous", everything[-1])
    later = signatures.find(everything)
    if later and not later.is_victim:
        return later
    return Finding("user_code", error.messages[0 if later else -1][0])


def _detail(text: str) -> str:
    lines = (printable(line.expandtabs(4)) for line in text.split("\n"))
    # A C++ stack would crowd out the message above it.
    kept = "\n".join(line for line in lines if not line.startswith("frame #"))
    return shortened(kept.strip("\n"), MAX_DETAIL)
