"""`resilient logs`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from elastic_agent.cli.job_flags import add_job_flags, client_for
from elastic_agent.cli.output import show
from elastic_agent.client.views import Json


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "Print the end of one rank's stdout and stderr, wherever the job sends its output. The "
        "rank's agent keeps up to 64 KiB of each in memory, until the rank starts again or the job "
        "ends. A progress bar is shown in its last state, colours are removed, and other control "
        "characters are escaped.\n\n"
        "The command needs the job key, and calls the agent directly. It exits with code 1 if the "
        "agent does not answer within 5 s."
    )
    parser.add_argument(
        "--rank", type=int, required=True, metavar="R", help="The rank, as in the worker's `RANK`."
    )
    parser.add_argument(
        "-n",
        "--lines",
        type=int,
        default=20,
        metavar="N",
        help="The most lines to print of each stream. Default: %(default)s.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_job_flags(parser)


def run(args: Namespace) -> int:
    result = client_for(args).logs(args.rank, args.lines)
    show(result, _lines_of(result), as_json=args.json)
    return 0


def _lines_of(result: Json) -> Iterator[str]:
    state = result["ended"] or "running"
    yield f"rank {result['rank']} on {result['node']}, round {result['round']}: {state}"
    for stream in ("stdout", "stderr"):
        yield f"--- {stream} ---" if result[stream] else f"--- {stream} is empty ---"
        yield from result[stream]
