"""Lets the tests of slow frameworks take their launch lines from the manual."""

import shlex


def launch(training, command, *options):
    """Start a guide's `command` with two workers, and with etcd so that a test can inspect it."""
    cluster = training.cluster
    training.prepare(seats=1, workers=2, warm_start=False)
    start, script = command.replace("\\\n", "").split("--standalone --nproc-per-node 8")
    flags = ("--nnodes", 1, "--nproc-per-node", 2, "--local-addr", "127.0.0.1")
    flags += ("--rdzv-backend", "etcd", *cluster.job_flags)
    return cluster.fork(*shlex.split(start), *flags, *shlex.split(script), *options, node="node0")
