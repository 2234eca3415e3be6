"""What the agent costs while all is well, and how soon a gang is stopped."""

import os
import signal
import subprocess
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.launchers import Job
from benchmarks.restart import STEP
from tests.support.cluster import BIN, PUPPET, until
from tests.support.processes import is_dead

AGENTS = {"ours": ["--agent", "resilient"], "stock": []}


def alone(job, name, workers, script):
    line = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(workers), script]
    return job.execute(BIN / "torchrun", *AGENTS[name], *line, node=name)


def megabytes(processes, kind="pss"):
    return sum(getattr(process.memory_full_info(), kind) for process in processes) / 2**20


def cpu_seconds(pid, thread=None):
    """From the scheduler's own count, which is in nanoseconds."""
    threads = [thread] if thread else os.listdir(f"/proc/{pid}/task")
    return (
        sum(int(Path(f"/proc/{pid}/task/{t}/schedstat").read_text().split()[0]) for t in threads)
        / 1e9
    )


def share_of_a_core(runs, *whose):
    def one():
        before = cpu_seconds(*whose)
        time.sleep(3)
        return (cpu_seconds(*whose) - before) / 3

    return median(one() for _ in range(runs))


def versus(what, ours, stock, unit):
    return (
        what,
        f"{ours:{unit[0]}} {unit[1]}",
        f"{stock:{unit[0]}} {unit[1]}",
        f"{ours / stock:.3f}",
    )


def measure(folder, etcd, runs):
    yield "Measure", "torchrun-resilient", "Standard torchrun", "Ratio"

    memory = {}
    for name in AGENTS:
        with Job(folder, etcd, "none") as job:
            agent = alone(job, name, 4, STEP)
            first = job.until_noted("stepped", 4)
            if name == "ours":
                agent.says("warm start is ready")
            memory[name] = [median(megabytes(agent.family()) for _ in range(runs))]
            memory[name].append(megabytes([agent.process], "rss"))
            if name == "ours":
                os.kill(first[0].pid, signal.SIGKILL)
                job.until_noted("stepped", 8)
                time.sleep(3)
                warm = median(megabytes(agent.family()) for _ in range(runs))
    (ours, our_agent), (stock, stock_agent) = memory.values()
    yield versus("Node memory (PSS) in the first round", ours, stock, (".0f", "MiB"))
    yield versus("Node memory (PSS) after a warm restart", warm, stock, (".0f", "MiB"))
    yield versus("Memory (RSS) of the agent alone", our_agent, stock_agent, (".0f", "MiB"))

    with Job(folder, etcd, "ours", STEP) as job:
        job.add(), job.add()
        worker = psutil.Process(job.until_noted("stepped", 2)[0].pid)
        job.settle()
        arbiter = job.on(job.status()["arbiter"]).process.pid
        yield (
            "CPU use of an agent that has workers and is the arbiter",
            f"{share_of_a_core(runs, arbiter):.2%} of a core",
            "n/a",
            "n/a",
        )
        probe = worker.threads()[1].id
        yield (
            "CPU use of the monitoring thread in a worker",
            f"{share_of_a_core(runs, worker.pid, probe):.2%} of a core",
            "n/a",
            "n/a",
        )
        seconds = median(
            timed(subprocess.check_output, [BIN / "resilient", "status", *job.job_flags])
            for _ in range(runs)
        )
        yield "Run time of `resilient status`", f"{seconds:.2f} s", "n/a", "n/a"

    with Job(folder, etcd, "ours", PUPPET) as job:
        job.workers = 2
        job.add(), job.add()
        seconds = median(seconds_to_stop(job, number + 1) for number in range(runs))
        yield "Time to stop 3 workers after the fourth is killed", f"{seconds:.2f} s", "n/a", "n/a"


def timed(action, *args):
    began = time.monotonic()
    action(*args)
    return time.monotonic() - began


def seconds_to_stop(job, round_):
    workers = [psutil.Process(worker.pid) for worker in job.round(round_)]
    return timed(lambda: (workers[0].kill(), until(lambda: all(map(is_dead, workers)))))
