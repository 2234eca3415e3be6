"""torchrun's command line, with our flags added. Standard library only, like the hook."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

# These arguments stay None unless given, because torchrun's defaults for them must not apply.
_NO_DEFAULT = ("max_restarts", "node_rank", "master_port")
# `run_help.py` describes these.
_OURS = ("agent", "restart_policy", "node_name", "failure_domain", "snapshot_interface")


class _Rejected(Exception):
    pass


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _Rejected(message)

    def format_usage(self) -> str:
        from elastic_agent.launch.run_help import described_flags

        return described_flags(self.prog).format_usage()

    def format_help(self) -> str:
        from elastic_agent.launch.run_help import help_text

        return help_text(self.prog, self._actions)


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


def from_another_launcher(theirs: Namespace, argv: Sequence[str]) -> Namespace:
    """Return what `parse` would, given the torchrun arguments that another launcher has filled in.

    `argv` is that launcher's command line. Its defaults are dropped, because the user did not
    choose them and they would hide `PET_` variables.
    """
    args = Namespace(**vars(theirs) | {name: _variable(name) for name in _OURS})
    own_words = argv[: len(argv) - len(args.training_script_args)]
    given = {word.partition("=")[0].removeprefix("--").replace("-", "_") for word in own_words}
    if not args.max_restarts and "max_restarts" not in given:
        variable = _variable("max_restarts")
        args.max_restarts = variable and int(variable)
    if args.rdzv_backend == "static" and "rdzv_backend" not in given and _variable("rdzv_backend"):
        for name in ("rdzv_backend", "rdzv_endpoint"):
            setattr(args, name, _variable(name) or getattr(args, name))
    args.rdzv_conf = args.rdzv_conf or _variable("rdzv_conf") or ""
    # Stock torchrun ignores the rank with other backends, so a config may give all nodes rank 0.
    if args.rdzv_backend != "static" and "node_rank" not in given and not _variable("node_rank"):
        args.node_rank = None
    args.master_port = int(args.master_port or 0)  # accelerate gives it as text.
    return args


def _variable(name: str) -> str | None:
    return os.environ.get(f"PET_{name.upper()}") or None


def _extended(stock: ArgumentParser) -> _Parser:
    parser = _Parser(stock.prog, parents=[stock], add_help=False)
    for name in _OURS:
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(*spellings, dest=name, default=_variable(name))
    return parser
