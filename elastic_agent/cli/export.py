"""`resilient export`."""

import argparse
import sys
from pathlib import Path

from elastic_agent.runtime.checkpoints.export import export
from rendezvous.util.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write the weights of a checkpoint that `State` saved to one file, which "
        "`torch.load(FILE, weights_only=True)` reads. The file holds a dict whose keys are the "
        "names that the script gave to `restore()`. Sharded tensors are joined, and optimizer "
        "state is left out. Needs no running job."
    )
    parser.add_argument(
        "folder",
        type=Path,
        metavar="FOLDER",
        help="A `checkpoint_dir`, to export its newest checkpoint, or one step's folder inside it.",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="The file to write.")
    parser.add_argument(
        "--from-lowest-rank",
        action="append",
        default=[],
        metavar="NAME",
        help="Allow this object or key, such as `net` or `net.bias`, to differ between the ranks, "
        "and export the lowest rank's value. Can be repeated.",
    )


def run(args: argparse.Namespace) -> int:
    def warn(text: str) -> None:
        print(printable(f"warning: {text}."), file=sys.stderr)

    step, names = export(args.folder, args.file, args.from_lowest_rank, warn)
    print(printable(f"{args.file} has {', '.join(names) or 'nothing'}, from {step}."))
    return 0
