"""`resilient nodes`."""

from argparse import ArgumentParser, Namespace

from elastic_agent.cli.job_flags import add_job_flags, client_for
from elastic_agent.cli.output import clock, show, table

_NONE = "no job has shared an exclusion. Jobs do so with the policy's placement.share_exclusions."


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "List the nodes that jobs have excluded for broken hardware and shared with the other jobs "
        "in an external etcd. A job shares its exclusions if its policy sets "
        "`placement.share_exclusions`. Needs no job id. `resilient status` shows one job's own "
        "exclusions."
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="Print a JSON list of objects with `node`, `reason`, `job` and `time`.",
    )
    add_job_flags(parser)


def run(args: Namespace) -> int:
    nodes = client_for(args).nodes()
    rows = [(one["node"], clock(one["time"]), one["job"], one["reason"]) for one in nodes]
    lines = table([("NODE", "SINCE", "FOUND BY", "FAULT"), *rows]) if rows else [_NONE]
    show(nodes, lines, as_json=args.json)
    return 0
