"""`resilient check-gpus`."""

import argparse
import sys

from elastic_agent.health.gpu_check import check, multiply, open_driver, visible_devices
from elastic_agent.health.nvml import Unhealthy
from rendezvous.util.text import counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a small computation on each visible GPU and, on NVIDIA GPUs, ask the driver for "
        "faults that need a reset or a repair. Exits 1 if a GPU is unhealthy or missing, or if "
        "there is no GPU. Use this command as a restart policy's `health_check`."
    )
    parser.add_argument(
        "--expect",
        type=int,
        default=0,
        metavar="N",
        help="Fail if fewer than N GPUs are visible. Without this flag, a GPU that the driver has "
        "never seen, as after a reboot, goes unnoticed.",
    )


def run(args: argparse.Namespace) -> int:
    try:
        count = check(open_driver(), visible_devices, multiply, expected=args.expect)
    except Unhealthy as error:
        print(printable(f"{error}."), file=sys.stderr)
        return 1
    print(f"{counted(count, 'GPU')} passed.")
    return 0
