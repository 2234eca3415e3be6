"""`resilient export`."""

import argparse
import sys
from pathlib import Path

from elastic_agent.runtime.checkpoints.export import export
from rendezvous.util.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write the newest checkpoint's weights as one file for torch.load(weights_only=True): a "
        "dict by the names given to restore(), with shards joined and optimizers left out."
    )
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="a checkpoint_dir, or one step's folder in it"
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--from-lowest-rank",
        action="append",
        default=[],
        metavar="NAME",
        help="an object, or a key such as net.bias, that may differ between the ranks",
    )


def run(args: argparse.Namespace) -> int:
    def warn(text: str) -> None:
        print(printable(f"warning: {text}."), file=sys.stderr)

    step, names = export(args.folder, args.file, args.from_lowest_rank, warn)
    print(printable(f"{args.file} has {', '.join(names) or 'nothing'}, from {step}."))
    return 0
