"""From a fault to the next step on all ranks, beside stock torchrun and ft_launcher."""

import os
import signal
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from matplotlib import pyplot

from benchmarks.launchers import NODE_LOST, Job
from tests.support.cluster import ROOT
from tests.support.processes import signal_all

STEP = Path(__file__).with_name("step.py")
CHART = ROOT / "docs" / "images" / "restart.svg"
NAMES = {"ours": "torchrun-resilient", "stock": "Standard torchrun", "ft": "ft_launcher"}
LAUNCH, WORKER, NODE = "Launch", "Worker killed", "Node killed, with a spare"
ARBITER, SILENT = (
    "Arbiter's node killed, with a spare",
    f"Node falls silent (`node_lost` is {NODE_LOST} s)",
)


def one_run(job):
    def worker_off_the_first_node():
        return next(w for w in job.journal("stepped")[-2:] if w.node != "node0")

    def with_a_spare(agent, number):
        job.add()
        job.settle()
        family = agent.family()
        seconds = job.seconds_to_next_step(lambda: signal_all(family, number))
        agent.kill_node()
        return seconds

    yield LAUNCH, job.seconds_to_next_step(lambda: (job.add(), job.add()))
    job.settle()
    pid = worker_off_the_first_node().pid
    yield WORKER, job.seconds_to_next_step(lambda: os.kill(pid, signal.SIGKILL))
    # For the others, the first node has the store, and they do not survive its loss.
    ours = job.launcher == "ours"
    other = "node0" if ours and job.status()["arbiter"] == "node1" else "node1"
    yield NODE, with_a_spare(job.on(other), signal.SIGKILL)
    if ours:
        yield ARBITER, with_a_spare(job.on(job.status()["arbiter"]), signal.SIGKILL)
        yield SILENT, with_a_spare(job.on(job.status()["seats"][1]["node"]), signal.SIGSTOP)


def bare_fork(folder, etcd, runs):
    with Job(folder, etcd, "none") as job:
        assert job.execute(sys.executable, STEP, "--bare", str(runs)).wait() == 0
        ends = job.journal("stepped")[1::2]
        return median(
            end.time - began.time for began, end in zip(job.journal("began"), ends, strict=True)
        )


def measure(folder, etcd, runs):
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(runs):
        for launcher in NAMES:
            with Job(folder, etcd, launcher, STEP) as job:
                for what, seconds in one_run(job):
                    print(f"{NAMES[launcher]}: {what}: {seconds:.2f} s", flush=True)
                    samples[what][launcher].append(seconds)
    medians = {what: {k: median(v) for k, v in found.items()} for what, found in samples.items()}
    plot(medians)

    yield "Event", *NAMES.values(), "Speed-up over the better alternative"
    for what, found in medians.items():
        peers = medians[NODE] if what == ARBITER else found
        best = min((seconds for name, seconds in peers.items() if name != "ours"), default=None)
        cells = (f"{found[name]:.2f} s" if name in found else "not run" for name in NAMES)
        yield what, *cells, f"{best / found['ours']:.1f}" if best else "n/a"
    bare = f"{bare_fork(folder, etcd, runs):.2f} s"
    yield "Lower bound: a bare fork, with no agent", bare, "n/a", "n/a", "n/a"


def plot(medians):
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed"}
    figure, charts = pyplot.subplots(2, figsize=(7, 3), sharex=True, layout="constrained")
    for chart, what in zip(charts, (WORKER, NODE), strict=True):
        bars = chart.barh(
            list(NAMES.values()),
            [medians[what][name] for name in NAMES],
            color=["#1a7f4b", "#98a2b3", "#98a2b3"],
        )
        chart.bar_label(bars, fmt="%.2f s", padding=4)
        chart.set_title(f"{what}: time to the next step (CPU, gloo)", loc="left", fontsize=10)
        chart.invert_yaxis()
        chart.margins(x=0.12)
        chart.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})
