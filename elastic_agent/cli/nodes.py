"""`resilient nodes`."""

from argparse import ArgumentParser, Namespace

from elastic_agent.cli.job_flags import add_job_flags, client_for
from elastic_agent.cli.output import clock, show, table

_NONE = "no job has shared an exclusion. Jobs do so with the policy's placement.share_exclusions."


def configure(parser: ArgumentParser) -> None:
    add_job_flags(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: Namespace) -> int:
    nodes = client_for(args).nodes()
    rows = [(one["node"], clock(one["time"]), one["job"], one["reason"]) for one in nodes]
    lines = table([("NODE", "SINCE", "FOUND BY", "FAULT"), *rows]) if rows else [_NONE]
    show(nodes, lines, as_json=args.json)
    return 0
