"""`resilient COMMAND`. Each command is a module with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence

from elastic_agent import hook
from elastic_agent.agent.signals import exit_on_stop_signals
from elastic_agent.launch import flags
from elastic_agent.reporting.logs import logging_to_stderr
from rendezvous.errors import ResilientError, UsageError
from rendezvous.util.text import printable
from rendezvous.version import VERSION

# Each command's module and help text. A module is imported only when its command is used.
COMMANDS = {
    "status": ("status", "show a job's seats, spares and exclusions, or list all jobs"),
    "history": ("history", "show each round, its cause and the time lost"),
    "mark-dead": ("orders", "exclude a node and move its seats, without waiting for it"),
    "drain": ("orders", "exclude a node after a planned stop, free of charge"),
    "revive": ("orders", "let an excluded node be used again"),
    "restart": ("orders", "restart the gang with the code as it is now, free of charge"),
    "stop": ("orders", "end the job with a planned stop"),
    "nodes": ("nodes", "list the bad nodes that jobs have told each other of"),
    "forget": ("forget", "remove ended jobs from etcd, by id or by age"),
    "dashboard": ("dashboard.server", "serve a live page, and Prometheus metrics"),
    "export": ("export", "write a checkpoint's weights as one file for torch.load"),
    "doctor": ("doctor", "check what goes wrong on a first day"),
    "selftest": ("selftest", "kill, freeze and hang a small job here, and see it recover"),
    "check-policy": ("check_policy", "check a restart policy, and try an error against it"),
    "check-gpus": ("check_gpus", "check this node's GPUs; made for a policy's health_check"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"]:
        return _run(words[1:])

    parser = argparse.ArgumentParser("resilient", description="Run and operate resilient jobs.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="the same as torchrun --agent resilient")
    for name, (module_name, text) in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        if words[:1] == [name]:
            module = importlib.import_module(f"{__package__}.{module_name}")
            command.set_defaults(command=name, run=module.run)
            module.configure(command)
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may have characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with logging_to_stderr(None):
            return int(args.run(args))
    except ResilientError as error:
        print("\n".join(map(printable, f"error: {error}".split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        sys.stderr.close()  # Otherwise Python prints an error when it flushes stdout at exit.
        return 128 + signal.SIGPIPE


def _run(argv: Sequence[str]) -> int:
    exit_on_stop_signals()
    from torch.distributed.run import get_args_parser

    stock = get_args_parser()
    stock.prog = "resilient run"
    args = flags.parse(stock, argv)
    args.agent = args.agent or "resilient"
    return hook.hand_over(args)
