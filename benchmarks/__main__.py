"""python -m benchmarks [TABLE ...]: measure, and write the tables into docs/performance.md."""

import argparse
import importlib
import re
import tempfile
from pathlib import Path

from examples.local_etcd import LocalEtcd
from tests.support.cluster import ROOT

TABLES = (
    "restart",
    "updates",
    "takeover",
    "security",
    "hangs",
    "stragglers",
    "steps",
    "overhead",
    "scale",
    "scrapes",
    "recovery",
    "snapshots",
    "checks",
    "trainer",
    "goodput",
)
PAGE = ROOT / "docs" / "performance.md"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--runs", type=int, default=5, help="each figure is the median of these")
    args = parser.parse_args()
    for name in args.tables or TABLES:
        with tempfile.TemporaryDirectory() as folder, LocalEtcd(Path(folder, "etcd")) as etcd:
            measure = importlib.import_module(f"benchmarks.{name}").measure
            head, *rows = measure(Path(folder), etcd, args.runs)
        table = "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
        print(table, flush=True)
        block = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        PAGE.write_text(block.sub(lambda found: found[1] + table + found[2], PAGE.read_text()))  # noqa: B023


if __name__ == "__main__":
    main()
