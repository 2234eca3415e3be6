"""`resilient check-gpus`."""

import argparse
import sys

from elastic_agent.health.gpu_check import check, multiply, open_driver, visible_devices
from elastic_agent.health.nvml import Unhealthy
from rendezvous.util.text import counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Check each visible GPU: a small computation and, on NVIDIA, the driver's record of "
        "its faults. "
        "Exits 1 if one is unhealthy or missing, or if there is none. "
        "Meant for a policy's health_check."
    )
    parser.add_argument(
        "--expect",
        type=int,
        default=0,
        metavar="N",
        help="fail with fewer GPUs; only this shows one that the driver has never seen",
    )


def run(args: argparse.Namespace) -> int:
    try:
        count = check(open_driver(), visible_devices, multiply, expected=args.expect)
    except Unhealthy as error:
        print(printable(f"{error}."), file=sys.stderr)
        return 1
    print(f"{counted(count, 'GPU')} passed.")
    return 0
