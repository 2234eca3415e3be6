"""What it costs to keep the launched code, and to deploy an edit with `resilient restart`."""

import os
import random
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.launchers import Job
from elastic_agent import JobClient

SCRIPT = Path(__file__).with_name("project.py").read_text()
MODULES, FUNCTIONS, KILLS = 100, 100, 10
BUILD = """
import torch
def build():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
"""
# There is no switch for this, as no user should want one.
WITHOUT_KEEPING = """
from elastic_agent.code import Files, Part, local, working_copy
async def show_nothing(*_, **__):
    return {}
working_copy.WorkingCopy.read = lambda *_: Files(Part(), Part())
local.LocalCode.show = show_nothing
"""
AGENT = "from elastic_agent.cli.main import main; raise SystemExit(main())"
NOT_KEPT, KEPT, EDITED = (
    "Worker killed, with code copies disabled",
    "Worker killed",
    "Worker killed after the script was edited",
)
COLD, UPDATE, COLD_UPDATE = (
    "Worker killed, with `warm_start: false`",
    "Edit deployed",
    "Edit deployed that changes the imports",
)
COMPARED_WITH = {KEPT: NOT_KEPT, EDITED: NOT_KEPT, UPDATE: COLD, COLD_UPDATE: COLD}


def launch(job, *, keeps=True, is_warm=True):
    job.policy(max_restarts=99, warm_start=is_warm)
    functions = "".join(
        f"def f{n}(x):\n    return x * {n} + len(str(x))\n" for n in range(FUNCTIONS)
    )
    for number in range(MODULES):
        job.write(f"module{number}.py", functions)
    job.write("layers.py", "".join(f"import module{n}\n" for n in range(MODULES)) + BUILD)
    job.write("train.py", SCRIPT)
    for node in ("node0", "node1"):
        program = AGENT if keeps else WITHOUT_KEEPING + AGENT
        job.execute(sys.executable, "-c", program, "run", *map(str, job.arguments()), node=node)
    job.until_noted("stepped", 2)
    if is_warm:
        job.settle()


def kill(job):
    time.sleep(random.uniform(0, 0.05))  # or else each kill of a job meets the same part of a step
    pid = job.journal("stepped")[-1].pid
    return job.seconds_to_next_step(lambda: os.kill(pid, signal.SIGKILL))


def update(job, edition, top=""):
    job.write("train.py", top + SCRIPT.replace("EDITION = 0", f"EDITION = {edition}"))
    seconds = job.seconds_to_next_step(JobClient(job.endpoint, job.job_id).restart)
    assert job.journal("stepped")[-1].edition == edition
    return seconds


def one_run(folder, etcd):
    with Job(folder, etcd, "ours", "train.py") as job:
        launch(job, keeps=False)
        yield from ((NOT_KEPT, kill(job)) for _ in range(KILLS))
    with Job(folder, etcd, "ours", "train.py") as job:
        launch(job)
        yield from ((KEPT, kill(job)) for _ in range(KILLS))
        job.write("train.py", "1 / 0")
        yield from ((EDITED, kill(job)) for _ in range(KILLS))
        update(job, 1)  # The agents load torch for their first save, which is long past as a rule.
        for edition in (2, 3):
            job.settle()
            yield UPDATE, update(job, edition)
        job.settle()
        yield COLD_UPDATE, update(job, 4, "import decimal\n")
    with Job(folder, etcd, "ours", "train.py") as job:
        launch(job, is_warm=False)
        yield from ((COLD, kill(job)) for _ in range(2))


def measure(folder, etcd, runs):
    samples = defaultdict(list)
    for _ in range(runs):
        for what, seconds in one_run(folder, etcd):
            print(f"{what}: {seconds:.3f} s", flush=True)
            samples[what].append(seconds)
    medians = {what: median(found) for what, found in samples.items()}
    yield "Event", "Time to the next step", "Ratio to the baseline"
    for what in (NOT_KEPT, KEPT, EDITED, COLD, UPDATE, COLD_UPDATE):
        ratio = medians[what] / medians[COMPARED_WITH.get(what, what)]
        yield what, f"{medians[what]:.2f} s", f"{ratio:.2f}"
