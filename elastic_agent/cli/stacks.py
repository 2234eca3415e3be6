"""`resilient stacks`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from elastic_agent.cli.job_flags import add_job_flags, client_for
from elastic_agent.cli.output import clock, show, table
from elastic_agent.client.views import Json
from rendezvous.util.text import abridged, counted

_MOST_RANGES = 8
_MOST_THREADS = 5
_WAITING_FILES = ("/threading.py", "/queue.py")


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "Print the Python stack of every rank of a running job. Ranks whose main threads are at "
        "the same place form one group. The rarest stack is printed last, followed by a table of "
        "all groups. The job keeps running.\n\n"
        "The command needs the job key, and calls each agent directly. If an agent does not answer "
        "within 5 s, the command names it, prints the other ranks, and exits with code 1."
    )
    parser.add_argument(
        "--rank", type=int, metavar="R", help="Show only this rank, with all its threads in full."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON, with all threads.")
    add_job_flags(parser)


def run(args: Namespace) -> int:
    result = client_for(args).stacks(args.rank)
    show(result, lines_of(result, all_threads=args.rank is not None), as_json=args.json)
    return 1 if result["unanswered"] else 0


def lines_of(result: Json, *, all_threads: bool) -> Iterator[str]:
    """The odd ranks come last, which is the part that stays on a terminal's screen."""
    groups, unanswered = result["groups"][::-1], result["unanswered"]
    for group in groups:
        if group["frames"]:
            yield f"{_ranks(group)} on {abridged(group['nodes'])}: {group['summary']}"
            # The thread that holds the GIL may be any of them.
            yield from _threads(group, in_full=all_threads or group["state"] == "silent")
            yield ""
    when = clock(result["time"])
    yield f"job {result['job']} is {result['phase']}, round {result['round']}, at {when}"
    if groups:
        rows = [
            (len(g["ranks"]), _ranges(g), abridged(g["nodes"], 2), g["summary"]) for g in groups
        ]
        yield from table([("COUNT", "RANKS", "NODES", "WHERE"), *rows])
    if unanswered:
        yield f"{counted(len(unanswered), 'agent')} did not answer:"
    for agent in unanswered:
        yield f"  {_ranks(agent)}: the agent on {agent['node']} {agent['reason']}."


def _threads(group: Json, *, in_full: bool) -> Iterator[str]:
    others = group["other_threads"]
    if in_full:
        for thread in others:
            yield f"  Another thread, in {_ranks(thread)}:"
            yield from _frames(thread["frames"])
    else:
        for thread in others[:_MOST_THREADS]:
            yield f"  Another thread, in {_ranks(thread)}: {_place(thread['frames'])}"
        if (more := len(others) - _MOST_THREADS) > 0:
            yield f"  ... and {more} more, which --rank shows."
    yield "  The main thread (most recent call last):"
    yield from _frames(group["frames"])


def _frames(frames: Sequence[Json]) -> Iterator[str]:
    for frame in frames:
        yield f'    File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}'
        if frame["code"]:
            yield f"      {frame['code']}"
        if frame["repeats"]:
            yield f"    [Previous line repeated {counted(frame['repeats'], 'more time')}]"


def _place(frames: Sequence[Json]) -> str:
    """The innermost frame that says more than that the thread waits."""
    frame = next((f for f in frames[::-1] if not f["file"].endswith(_WAITING_FILES)), frames[-1])
    return f"{frame['function']} ({frame['file'].rpartition('/')[2]}:{frame['line']})"


def _ranks(some: Json) -> str:
    return f"{'rank' if len(some['ranks']) == 1 else 'ranks'} {_ranges(some)}"


def _ranges(some: Json) -> str:
    ranges = some["ranges"].split(", ")
    return ", ".join(ranges[:_MOST_RANGES]) + (", ..." if len(ranges) > _MOST_RANGES else "")
