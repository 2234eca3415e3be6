"""`resilient revive`."""

from argparse import ArgumentParser, Namespace
from functools import partial

from elastic_agent.cli.jobs import add_job_flags, with_job
from rendezvous.errors import ResilientError
from rendezvous.keys import Keys
from rendezvous.records import Exclusion, Job
from rendezvous.roster import Roster
from rendezvous.store import Delete, Store
from rendezvous.text import abridged, printable


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE", help="its name, as `resilient status` shows it")
    add_job_flags(parser)


def run(args: Namespace) -> int:
    with_job(args, partial(_revive, args.node))
    print(printable(f"node {args.node} may be used again. Start an agent there."))
    return 0


async def _revive(node: str, store: Store, keys: Keys, roster: Roster, job: Job) -> None:
    excluded = sorted(roster.all(Exclusion))
    if node not in excluded:
        others = f"These are: {abridged(excluded, most=20)}" if excluded else "No node is"
        raise ResilientError(f"node {node!r} is not excluded from job {keys.job_id}. {others}.")
    await store.write([Delete(keys.exclusion(node))], {})
