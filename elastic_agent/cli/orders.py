"""`resilient mark-dead`, `drain`, `revive`, `restart` and `stop`."""

from argparse import ArgumentParser, Namespace

from elastic_agent.cli.job_flags import add_job_flags, client_for
from rendezvous.util.text import printable


def configure(parser: ArgumentParser) -> None:
    order = parser.get_default("command")
    if order not in ("restart", "stop"):
        parser.add_argument("node", metavar="NODE", help="its name or address, or an agent's id")
    if order != "revive":
        parser.add_argument("--reason", default="", metavar="TEXT", help="for the job's history")
    parser.add_argument(
        "--wait", action="store_true", help="until it has taken effect, without limit"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="wait, but only so long")
    add_job_flags(parser)


def run(args: Namespace) -> int:
    method = getattr(client_for(args), args.command.replace("-", "_"))
    given = {name: getattr(args, name) for name in ("node", "reason") if name in args}
    wait = args.wait if args.timeout is None else args.timeout
    print(printable(method(**given, wait=wait)))
    return 0
