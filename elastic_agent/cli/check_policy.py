"""`resilient check-policy`: show what a policy file means, and try a failure against it."""

import argparse
import os
from collections.abc import Callable

from elastic_agent.diagnosis.diagnose import diagnose
from elastic_agent.policy import values
from elastic_agent.policy.mistakes import Mistake
from elastic_agent.policy.model import RestartPolicy, as_written
from elastic_agent.policy.rules import ConfiguredPolicy
from elastic_agent.workers import WorkerExit
from rendezvous.errors import UsageError
from rendezvous.records.faults import Fault
from rendezvous.records.job import RestartCounters
from rendezvous.util.text import printable

_TAIL = 64 * 1024  # bytes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Validate a restart policy, and print it with every default filled in. Exits 2 if the "
        "policy has a mistake. If flags describe a worker's failure, print instead which rule "
        "matches and what the job would do."
    )
    parser.add_argument("file", metavar="FILE", help="The policy, in YAML or JSON.")
    status = parser.add_mutually_exclusive_group()
    status.add_argument(
        "--exit-code", "--exit_code", metavar="N", help="Test a worker that exits with this code."
    )
    status.add_argument(
        "--signal",
        metavar="NAME",
        help="Test a worker that is killed by this signal, such as `SIGSEGV` or `11`.",
    )
    parser.add_argument(
        "--stderr-file",
        "--stderr_file",
        metavar="LOG",
        help="Test a worker whose error output is in this file. The exit code is 1 unless you "
        "give `--exit-code` or `--signal`.",
    )


def run(args: argparse.Namespace) -> int:
    policy = RestartPolicy.load(args.file)
    if args.exit_code is None and args.signal is None and args.stderr_file is None:
        print(_as_yaml(policy), end="")
    else:
        print(_dry_run(policy, _worker_exit(args)))
    return 0


def _as_yaml(policy: RestartPolicy) -> str:
    import yaml

    keys = as_written(policy)
    return "".join(
        # Lists of plain values go on one line, as people write them.
        yaml.safe_dump(
            {key: value},
            sort_keys=False,
            default_flow_style=None if isinstance(value, list) else False,
            width=1000,
            allow_unicode=True,
        )
        for key, value in keys.items()
    )


def _worker_exit(args: argparse.Namespace) -> WorkerExit:
    signal = _option("--signal", args.signal, values.signal_number)
    exit_code = _option("--exit-code", args.exit_code, values.exit_code)
    return WorkerExit(
        rank=0,
        local_rank=0,
        exit_code=None if signal else exit_code or 1,
        signal=signal,
        stderr="" if args.stderr_file is None else _tail(args.stderr_file),
    )


def _option(flag: str, text: str | None, read: Callable[[object], int]) -> int | None:
    try:
        return None if text is None else read(text)
    except Mistake as mistake:
        raise UsageError(f"{flag}: {mistake}") from None


def _tail(path: str) -> str:
    try:
        with open(path, "rb") as file:
            if file.seekable():
                file.seek(max(os.fstat(file.fileno()).st_size - _TAIL, 0))
            tail = b""
            while chunk := file.read(_TAIL):
                tail = (tail + chunk)[-_TAIL:]
                if file.seekable():
                    break  # A device such as /dev/zero has no end.
    except OSError as error:
        raise UsageError(
            f"--stderr-file: cannot read {printable(path)} ({error.strerror}). "
            "Give the path of a worker's log."
        ) from None
    return tail.decode(errors="replace")


def _dry_run(policy: RestartPolicy, worker: WorkerExit) -> str:
    fault = diagnose(worker, (), policy, agent="", node="a node", seat=0)
    assert fault, "a worker that dies by itself has a fault"
    rules = ConfiguredPolicy(policy)
    choice = rules.choose(fault)
    facts = {
        "failure": str(fault),
        "cause": fault.kind + _explanation(fault),
        "matches": choice.title or "no rule, so the default applies",
        "action": choice.action,
        "node": "excluded" if rules.excludes(fault) else "not excluded",
        "outcome": rules.decide_restart(fault, RestartCounters(), round_lasted=0).sentence,
    }
    return "\n".join(f"{name + ':':9}{text}" for name, text in facts.items())


def _explanation(fault: Fault) -> str:
    if fault.timed_out:
        return " (a victim that timed out; if every report is like it, the cause is hang)"
    if fault.victim:
        return " (a victim; rules see it only if no other rank is to blame)"
    if fault.network:
        return " (trouble with a connection; the network is tested before a node is blamed)"
    if fault.widespread:
        return " (of a kind that hits every node at once)"
    return " (a user-code error)" if fault.user_code else ""
