"""Run the benchmarks, and write their tables into docs/explanation/performance.md."""

import argparse
import importlib
import tempfile
from pathlib import Path

from examples.local_etcd import LocalEtcd
from scripts.manual.markdown import replace_section, table
from tests.support.cluster import ROOT

TABLES = (
    "restart",
    "updates",
    "takeover",
    "security",
    "hangs",
    "hang_timeout",
    "stragglers",
    "steps",
    "overhead",
    "scale",
    "scrapes",
    "recovery",
    "snapshots",
    "snapshot_steps",
    "large_save",
    "checks",
    "verdicts",
    "step_overhead",
    "trainer",
    "goodput",
)
PAGE = ROOT / "docs" / "explanation" / "performance.md"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--runs", type=int, default=5, help="each figure is the median of these")
    args = parser.parse_args()
    for name in args.tables or TABLES:
        with tempfile.TemporaryDirectory() as folder, LocalEtcd(Path(folder, "etcd")) as etcd:
            measure = importlib.import_module(f"benchmarks.{name}").measure
            header, *rows = measure(Path(folder), etcd, args.runs)
        markdown = table(header, rows)
        print(markdown, end="\n\n", flush=True)
        PAGE.write_text(replace_section(PAGE.read_text(), name, markdown))


if __name__ == "__main__":
    main()
