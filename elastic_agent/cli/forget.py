"""`resilient forget`."""

from argparse import ArgumentParser, Namespace

from elastic_agent.cli.job_flags import add_job_flags, client_for
from elastic_agent.policy import values
from elastic_agent.policy.mistakes import Mistake
from rendezvous.errors import UsageError
from rendezvous.util.text import printable


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "Delete a job's records from etcd: its status, its exclusions and the history of all its "
        "runs. Give either an id or `--older-than`. A job that still has agents is never deleted. "
        "Checkpoints, and exclusions that the job has shared with other jobs, are kept."
    )
    parser.add_argument(
        "job", nargs="?", metavar="ID", help="The job to delete. The same as `--rdzv-id`."
    )
    parser.add_argument(
        "--older-than",
        metavar="AGE",
        help="Delete every job that has had no agent for this long, such as `12h` or `7d`.",
    )
    add_job_flags(parser)


def run(args: Namespace) -> int:
    args.rdzv_id = args.job or args.rdzv_id
    if bool(args.rdzv_id) == (args.older_than is not None):
        raise UsageError("give either a job's id or --older-than. PET_RDZV_ID counts as an id.")
    if args.rdzv_id:
        print(printable(client_for(args).forget()))
        return 0
    try:
        seconds = values.duration(args.older_than)
    except Mistake as mistake:
        raise UsageError(f"--older-than: {mistake}") from None
    forgotten = client_for(args).forget_older_than(seconds)
    for job_id in forgotten:
        print(printable(f"job {job_id} is forgotten."))
    if not forgotten:
        print("no job ended that long ago.")
    return 0
