"""`resilient history`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from elastic_agent.cli.job_flags import add_job_flags, client_for
from elastic_agent.cli.output import clock, show, table
from elastic_agent.client.views import Json
from elastic_agent.reporting.report import account_lines
from rendezvous.util.text import counted, duration


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "Show where a job's time went, each restart with its cause and cost, the faults of each "
        "node, and earlier runs with the same id. After a job has ended, only an external etcd "
        "still has its history."
    )
    parser.add_argument("--json", action="store_true", help="Print a JSON object.")
    parser.add_argument(
        "--errors",
        action="store_true",
        help="Also show the traceback or error output of each restart's cause.",
    )
    add_job_flags(parser)


def run(args: Namespace) -> int:
    history = client_for(args).history()
    show(history, _lines(history, errors=args.errors), as_json=args.json)
    return 0


def _lines(history: Json, *, errors: bool) -> Iterator[str]:
    earlier = history["earlier_runs"]
    below = f" ({counted(len(earlier), 'earlier run')} below)" if earlier else ""
    yield f"job {history['job']}: {history['phase']}{below}"
    yield from _run_lines(history, errors)
    for run in earlier:
        yield ""
        yield (
            f"earlier run {run['run']}: {run['phase']}, launched {clock(run['launched'])}, "
            f"replaced {clock(run['replaced'])}"
        )
        yield from _run_lines(run, errors)


def _run_lines(history: Json, errors: bool) -> Iterator[str]:
    has_restarted = any(entry["round"] > 1 for entry in history["rounds"])
    may_hide_repeats = has_restarted and not history["knows_steps"]
    yield from account_lines(history["account"], may_hide_repeats=may_hide_repeats)
    if faults := history["faults_by_node"]:
        yield "faults by node:"
        counts = (", ".join(f"{n} {kind}" for kind, n in one.items()) for one in faults.values())
        yield from (f"  {line}" for line in table(list(zip(faults, counts, strict=True))))

    rounds = history["rounds"]
    round_ends = {(entry["ended"], entry["outcome"]) for entry in rounds}
    entries = [(entry["started"], list(_start(entry))) for entry in rounds]
    entries += [(entry["ended"], list(_end(entry, errors))) for entry in rounds if entry["ended"]]
    entries += [
        (event["time"], [event["message"]])
        for event in history["events"]
        if event["type"] != "started" and (event["time"], event["message"]) not in round_ends
    ]
    # A round's end and the next one's start may have the same time. The start goes last.
    entries.sort(key=lambda entry: (entry[0], entry[1][0].endswith(" started.")))
    for time, (first, *rest) in entries:
        yield f"{clock(time)}  {first}"
        yield from (f"    {line}" for line in rest)


def _start(entry: Json) -> Iterator[str]:
    yield f"round {entry['round']} started."
    if entry["restored_from"]:
        step, source = entry["restored_step"], entry["restored_from"]
        yield f"restored step {step} from {source} (resume check: {entry['resumed']})"


def _end(entry: Json, errors: bool) -> Iterator[str]:
    yield entry["outcome"]
    facts = f"trained for {duration(entry['trained'])}"
    if entry["time_lost"] is not None:
        phases = (f"{name.replace('_', ' ')} {duration(s)}" for name, s in entry["phases"].items())
        facts += f", lost {duration(entry['time_lost'])} ({', '.join(phases)})"
    yield facts
    if errors and entry["cause"]:
        yield from entry["cause"]["detail"].splitlines()
