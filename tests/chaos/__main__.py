"""Hit a real job at random, check the promises, and compare its weights with an undisturbed run."""

import argparse
import contextlib
import io
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from examples.local_etcd import etcd_cluster
from tests.chaos import bad_nodes
from tests.chaos import network as networks
from tests.chaos.bad_steps import BadStepStorm, OnlyBadSteps
from tests.chaos.storm import Storm
from tests.support.cluster import Cluster

_INSIDE = "CHAOS_HAS_ITS_OWN_NETWORK"


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--duration", type=float, default=0, help="go on for at least these seconds"
    )
    parser.add_argument("--faults", type=int, default=0, help="and for at least this many faults")
    parser.add_argument(
        "--bad-nodes",
        nargs="*",
        choices=[*bad_nodes.OF_WORKERS, *bad_nodes.OF_LINKS],
        help="begin with a node of each of these kinds, or of every kind",
    )
    parser.add_argument(
        "--state",
        action="store_true",
        help="a job with a State, with drains, disk errors and bad steps too",
    )
    parser.add_argument(
        "--bad-steps", action="store_true", help="a job with a State, with bad steps alone"
    )
    args = parser.parse_args()
    if _INSIDE not in os.environ and networks.is_allowed():
        os.environ[_INSIDE] = "1"
        os.execvp("unshare", ["unshare", "--net", *sys.orig_argv])

    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"The logs are in {folder}, which is removed if all goes well.")
    with contextlib.ExitStack() as stack:
        network = None
        if _INSIDE in os.environ:
            network = stack.enter_context(contextlib.closing(networks.Network()))
        else:
            print("No partitions: they need `ip`, and the right to make network namespaces.")
        members = stack.enter_context(
            etcd_cluster(folder, host=networks.HUB if network else "127.0.0.1")
        )
        cluster = Cluster(folder / "job", ",".join(member.endpoint for member in members))
        stack.callback(close_quietly, cluster)
        storm_class = OnlyBadSteps if args.bad_steps else BadStepStorm if args.state else Storm
        storm = storm_class(cluster, members, network, random.Random(args.seed))
        storm.begin()
        began = time.monotonic()
        if storm.bad_nodes.keys().isdisjoint(bad_nodes.OF_LINKS):
            print("No bad links: they need network namespaces, and `tc` with u32 and mirred.")
        for kind in storm.bad_nodes if args.bad_nodes is not None else ():
            if kind in args.bad_nodes or not args.bad_nodes:
                storm.spoil_a_node(kind)
        while time.monotonic() - began < args.duration or storm.faults.total() < max(
            args.faults, 1
        ):
            storm.strike()
        weights, calm = storm.end()
        report(storm, cluster.status()["restarts"] - 1, time.monotonic() - began)

    print(f"weights: {weights}\nwithout faults: {calm}")
    assert weights == calm, "the weights differ"
    assert not storm.problems, "\n".join(storm.problems)
    for name, early, late in storm.growth():
        assert late <= 1.02 * early + 3, f"{name} grew"
    shutil.rmtree(folder)


def close_quietly(cluster):
    with contextlib.redirect_stdout(io.StringIO()):
        cluster.close()


def report(storm, restarts, seconds):
    faults = storm.faults.total()
    print(
        f"\n{faults} faults, {storm.in_restarts} of them in a restart: "
        f"{restarts} restarts in {seconds:.0f} s"
    )
    for name, count in storm.faults.most_common():
        times = storm.recoveries[name]
        print(
            f"  {name.replace('_', ' '):<26}{count:>4}"
            + (f"   training after {median(times):.1f} s" if times else "")
        )
    for line in storm.findings():
        print(line)
    for name, early, late in storm.growth():
        print(f"{name}: {early:g} in the second quarter, {late:g} in the last")


if __name__ == "__main__":
    main()
