"""Pure: turns a worker's exit status and output into the fault that its agent reports."""

import builtins
import re
import signal
from collections.abc import Sequence

from elastic_agent.boot._resilient_checkpoint_guard import ERROR as CHECKPOINTS_AT_RISK
from elastic_agent.diagnosis import output, signatures
from elastic_agent.diagnosis.output import Error, Line
from elastic_agent.diagnosis.signatures import Finding
from elastic_agent.policy import patterns
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.workers import FailedCollective, WorkerExit
from rendezvous.core.starting_over import PREPARE_TRAINER
from rendezvous.records.faults import Cause, Fault
from rendezvous.util.text import abridged, printable, shortened

MAX_ERROR = 240  # bytes
MAX_DETAIL = 4096  # bytes
_LAST_LINES = 20
_USAGE_LINES = 500
# Errors that no restart can fix.
_FATAL = (
    "elastic_agent.runtime.state.StateLostError",
    "elastic_agent.runtime.errors.NoRoomError",
    "elastic_agent.runtime.errors.SaveError",
    "elastic_agent.runtime.checkpoints.parts.MismatchError",
    CHECKPOINTS_AT_RISK,
)
_OURS = "elastic_agent."
_SCRIPT_LABELS = ("user_code", "ambiguous")
# torch.distributed.checkpoint raises on every rank, with the tracebacks of those that have failed.
_CHECKPOINT_FAILED = re.compile(r"CheckpointException ranks:dict_keys\(\[([0-9, ]+)\]\)")
# The built-in subclasses of OSError. A worker's probe also recognizes those of libraries.
_OS_ERRORS = [
    n for n, v in vars(builtins).items() if isinstance(v, type) and issubclass(v, OSError)
]
# How an error of the operating system reads in Rust's libraries (safetensors) and in torch's C++.
_NATIVE_OS_ERROR = r"\(os error [0-9]+\)|open file failed with strerror|: fd [0-9]+ failed with "
_OS_ERROR = re.compile(rf"(?m)^({'|'.join(_OS_ERRORS)})\b|\[Errno -?[0-9]+\]|{_NATIVE_OS_ERROR}")
# How argparse and click refuse a command line, and the code with which they then exit.
_BAD_ARGUMENTS = re.compile(r"(?ms)^[Uu]sage: .*^(?P<line>(\S[^\n]*: error|Error): [^\n]*)")
_USAGE_STATUS = 2
# pdb's prompt, and the question that it asks before it quits from Python 3.14 on.
_PDB_PROMPT = re.compile(r"(\(Pdb\)|Quitting pdb will kill the process\..*)\s*$")
# Text that marks a log line of NCCL itself, or of torch's new NCCL backend.
_NCCL_MARKS = ("NCCL WARN", "] [TC]")
_NEW_BACKEND_PREFIX = re.compile(r"^\[[^]]*\] \[TC\](\[[^]]*\])* ")  # its time, source and group
# The exit statuses after an uncaught exception, in Python and in C++.
_ERROR_STATUSES = (1, 128 + signal.SIGABRT)
# A wrapper script passes on its child's death by a signal as one of these exit codes.
_SIGNAL_STATUSES = range(128 + 1, 128 + signal.NSIG)
# The frames in which Hugging Face's or Lightning's trainer loads a checkpoint, and Hugging Face's
# error for an empty folder.
_LOADING = re.compile(
    r'transformers/(trainer|trainer_callback|integrations/deepspeed)\.py", line \d+, in '
    r"(_load_(from_checkpoint|optimizer_and_scheduler|rng_state|scaler)|load_from_json"
    r"|deepspeed_load_checkpoint)$"
    r'|connectors/checkpoint_connector\.py", line \d+, in resume_start$'
    r"|No valid checkpoint found in output directory",
    re.MULTILINE,
)


def diagnose(
    worker: WorkerExit,
    kernel_lines: Sequence[str],
    policy: RestartPolicy,
    *,
    agent: str,
    node: str,
    seat: int,
) -> Fault | None:
    """Return the worker's fault, or None if it finished or was stopped with no error of its own."""
    if worker.finished:
        return None
    if worker.agent_frozen:
        why = "its agent was frozen, so its workers were killed"
        return Fault(kind="node_lost", agent=agent, node=node, seat=seat, error=why)
    if worker.unsaved:
        why = _one_line(Finding("ambiguous", f"the last save has failed: {worker.unsaved}"))
        return Fault(
            kind="crash", agent=agent, node=node, seat=seat, rank=worker.rank, error=why, fatal=True
        )
    status = 128 + worker.signal if worker.signal else worker.exit_code
    was_killed = status in _SIGNAL_STATUSES
    collective = worker.collective
    died_of_error = bool(collective) or (not worker.stopped and status in _ERROR_STATUSES)
    stderr, stdout = output.lines_of(worker.stderr), output.lines_of(worker.stdout)
    error, finding = _examine(worker.recorded, stderr, stdout, died_of_error)

    if error and finding and not finding.is_victim:
        finding = _classify_checkpoint(error, worker.rank) or finding
    if collective:
        finding = _classify_collective(collective, finding)
    elif worker.stopped:
        if not (error and finding) or finding.is_victim:
            return None
        if not (error.is_traceback or finding.is_conclusive):
            return None
    elif error and finding and not (died_of_error or error.is_certain or finding.is_conclusive):
        # The worker was killed or chose to exit, so the last error that it printed need not be why.
        if was_killed and not _may_explain_a_kill(error, finding):
            error = None
        finding = Finding("ambiguous", finding.line if error and not finding.is_victim else "")
    if not worker.stopped and worker.exit_code == _USAGE_STATUS:
        finding = _classify_usage_error(stderr) or finding
    if not (finding and finding.is_hardware):
        finding = signatures.find_xid(kernel_lines) or finding
    finding = finding or Finding("ambiguous", "")

    searched = output.joined([*output.lines_of(worker.recorded), *stderr])
    wanted = {rule.when.stderr for rule in policy.rules if rule.when.stderr}
    kind: Cause = "hang" if collective and finding.label == "timed_out" else "crash"
    if error:
        detail = error.text
    elif collective or was_killed:
        detail = ""  # After a failed collective, the worker's stack fills this.
    else:
        detail = _unrecognized_output(stderr)
    is_os_error = worker.raised_os_error or (error and _OS_ERROR.search(error.text))
    is_raised = error and error.is_traceback and finding.label in _SCRIPT_LABELS
    is_step_error = is_raised and not (is_os_error or was_killed or finding.line.startswith(_OURS))
    fault = Fault(
        kind="hardware" if finding.is_hardware else kind,
        agent=agent,
        node=node,
        seat=seat,
        rank=worker.rank,
        exit_code=None if worker.stopped else worker.exit_code,
        signal=None if worker.stopped else worker.signal,
        error=_one_line(finding),
        detail=_detail(detail),
        victim=finding.is_victim,
        timed_out=finding.label == "timed_out",
        user_code=finding.label == "user_code",
        mistake=finding.label == "user_code" and not is_os_error,
        widespread=finding.label == "widespread",
        network=finding.label == "network",
        fatal=finding.line.startswith(_FATAL),
        after_step=worker.committed if is_step_error else None,
        advice=_advice(error.text) if error and finding.label in _SCRIPT_LABELS else "",
        matches=patterns.matching(wanted, searched),
        unnoticed=collective.waited if collective else worker.lingered,
    )
    if _has_left_pdb(worker, finding):
        return fault.replace(fatal=True, advice="the user quit pdb")
    return fault


def diagnose_node(kernel_lines: Sequence[str], *, agent: str, node: str, seat: int) -> Fault | None:
    """Return a hardware fault from the kernel log. A worker whose GPU has died often just hangs."""
    if finding := signatures.find_xid(kernel_lines):
        return Fault(kind="hardware", agent=agent, node=node, seat=seat, error=_one_line(finding))
    return None


def is_own_error(traceback: str) -> bool:
    """Whether a traceback shows the worker's own fault, which a lost peer cannot have caused."""
    _, finding = _examine(traceback, (), (), died_of_error=True)
    return finding is None or finding.is_hardware or finding.label == "user_code"


def _examine(
    recorded: str, stderr: Sequence[Line], stdout: Sequence[Line], died_of_error: bool
) -> tuple[Error, Finding] | tuple[None, None]:
    """Return the error that ended the worker, and its classification."""
    printed = output.last_error(stdout, died_of_error=died_of_error)
    if printed and not (printed.is_traceback or _is_about_the_node(_classify(printed))):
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
    more_severe = (
        pair for pair in examined if _is_about_the_node(pair[1]) and pair[1].row <= finding.row
    )
    return next(more_severe, examined[0])


def _is_about_the_node(finding: Finding) -> bool:
    """Whether a log line can be trusted as the cause, even if it is not part of an exception."""
    is_nccls = finding.has_signature and any(mark in finding.line for mark in _NCCL_MARKS)
    return finding.is_conclusive or (
        is_nccls and finding.label in ("widespread", "ambiguous", "network")
    )


def _may_explain_a_kill(error: Error, finding: Finding) -> bool:
    """Whether an error is worth showing beside a signal. Healthy programs log errors too."""
    is_telling = finding.has_signature and not (finding.is_victim or finding.label == "widespread")
    return error.is_traceback or error.is_fatal_message or is_telling


def _unrecognized_output(stderr: Sequence[Line]) -> str:
    """Quote what a worker wrote just before it chose to exit, without calling that its error."""
    text = output.joined(output.last_words(stderr)[-_LAST_LINES:])
    return text and f"No error message was recognized. The worker's stderr ends with:\n{text}"


def _classify_usage_error(stderr: Sequence[Line]) -> Finding | None:
    refusal = _BAD_ARGUMENTS.search(output.joined(stderr[-_USAGE_LINES:]))
    return refusal and Finding("user_code", refusal["line"])


def _has_left_pdb(worker: WorkerExit, finding: Finding) -> bool:
    """Whether the user quit pdb. After a post-mortem session, the only trace is the prompt."""
    is_at_prompt = worker.exit_code == 1 and _PDB_PROMPT.search(worker.stdout[-200:])
    return not worker.stopped and bool(finding.line.startswith("bdb.BdbQuit") or is_at_prompt)


def _classify_collective(collective: FailedCollective, printed: Finding | None) -> Finding:
    """Classify a failed collective: the worker is a victim, unless NCCL's error points at it."""
    label = "timed_out" if collective.timed_out else "victim"
    if not (printed and printed.has_signature) or printed.label == "user_code":
        return Finding(label, collective.error)
    if collective.timed_out and not _is_about_the_node(printed):
        return Finding(label, collective.error)
    # The watchdog describes the collective first, at a length that would crowd out the error.
    return printed._replace(line=printed.line.rpartition("async exception: ")[2])


def _classify_checkpoint(error: Error, rank: int) -> Finding | None:
    """Classify a failed distributed save or load: this rank's error, or else who has failed."""
    if not (listed := _CHECKPOINT_FAILED.search(error.text)):
        return None
    ranks = listed[1].split(", ")
    if str(rank) not in ranks:
        return Finding("victim", f"the checkpoint has failed on rank {abridged(ranks)}")
    own = error.text.partition(f" (RANK {rank})\n")[2].partition("\nTraceback (most")[0]
    if not (message := [line for line in own.split("\n") if line[:1] not in ("", " ")]):
        return None
    return signatures.find(message) or Finding("user_code", message[0])


def _classify(error: Error) -> Finding:
    everything = [line for message in error.messages for line in message]
    most_severe = signatures.find([*everything, *error.aftermath])
    if most_severe and most_severe.is_conclusive:
        return most_severe
    # The first exception of a chain is what went wrong. The rest happened while handling it.
    if finding := signatures.find(error.messages[0]):
        return finding
    if not error.is_traceback:
        return Finding("ambiguous", everything[-1])
    later = signatures.find(everything)
    if later and not later.is_victim:
        return later
    return Finding("user_code", error.messages[0 if later else -1][0])


def _advice(traceback: str) -> str:
    """Return advice for a trainer's checkpoint error, which more restarts will not fix."""
    if f"{CHECKPOINTS_AT_RISK}: " in traceback:
        return (
            "The checkpoints are unharmed. To resume from the newest complete one, add "
            f"{PREPARE_TRAINER}. To start afresh, give the trainer another folder"
        )
    if _LOADING.search(traceback) and "elastic_agent/runtime/frameworks/" not in traceback:
        return (
            "The trainer cannot load its checkpoint, which a fault may have left incomplete. To "
            f"resume from the newest complete one, add {PREPARE_TRAINER}"
        )
    return ""


def _one_line(finding: Finding) -> str:
    line = _NEW_BACKEND_PREFIX.sub("", finding.line.strip())
    return shortened(printable(line), MAX_ERROR, " ... ")


def _detail(text: str) -> str:
    lines = (printable(line.expandtabs(4)) for line in text.split("\n"))
    # A C++ stack would crowd out the message above it.
    kept = "\n".join(line for line in lines if not line.startswith("frame #"))
    return shortened(kept.strip("\n"), MAX_DETAIL)
