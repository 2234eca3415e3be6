"""torchrun's command line, with our flags added. Standard library only, like the hook."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

# These are None unless they were given, because torchrun's defaults for them must not count.
_NO_DEFAULT = ("max_restarts", "node_rank", "master_port")


class _Rejected(Exception):
    pass


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _Rejected(message)


def parse(stock: ArgumentParser, argv: Sequence[str]) -> Namespace:
    """Parse as `stock` would, but show argparse nothing that follows the script's name.

    Among the script's arguments, argparse would drop a `--`, and fail on anything that looks like
    an ambiguous abbreviation of one of torchrun's flags.
    """
    parser = _extended(stock)
    complaint = "the following arguments are required: training_script"
    for end in range(1, len(argv) + 1):
        unset = {name: None for name in _NO_DEFAULT if f"PET_{name.upper()}" not in os.environ}
        try:
            args = parser.parse_args(argv[:end], Namespace(**unset))
        except _Rejected as rejection:
            complaint = str(rejection)
        else:
            args.training_script_args = list(argv[end:])
            return args
    parser.print_usage(sys.stderr)
    print(f"{parser.prog}: error: {complaint}", file=sys.stderr)
    raise SystemExit(2)


def _extended(stock: ArgumentParser) -> _Parser:
    parser = _Parser(stock.prog, description=stock.description, parents=[stock], add_help=False)
    group = parser.add_argument_group("torchrun-resilient")
    for name, metavar, text in (
        ("agent", "NAME", "The agent to run: resilient."),
        ("restart_policy", "FILE", "A YAML file that says what to do after each kind of failure."),
        ("node_name", "NAME", "This machine. Default: NODE_NAME, SLURMD_NODENAME, the host name."),
    ):
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        default = os.environ.get(f"PET_{name.upper()}") or None
        group.add_argument(*spellings, dest=name, metavar=metavar, default=default, help=text)
    return parser
