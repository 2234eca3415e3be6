"""Train on three "nodes" of this machine, kill a worker and then a node, and compare the weights.

Exits 0 only if they are bit-identical to those of a run that nothing disturbed.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

from local_etcd import LocalEtcd

from elastic_agent import JobClient
from elastic_agent.selftest.local_job import JobError, LocalJob

TRAIN = Path(__file__).resolve().with_name("train.py")
# Other lines, such as the tracebacks of ranks that saw their peer die, are kept for a failure.
WORTH_SHOWING = re.compile(r"\[resilient |step \d+|\d+ ranks on |final weights")


def show(line: str) -> None:
    if WORTH_SHOWING.match(line):
        print("   ", line, flush=True)


def say(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def final_weights(job: LocalJob) -> str:
    weights = job.expect(r"final weights: (\w+)")[1]
    job.finish()
    return weights


def undisturbed(job: LocalJob, client: JobClient) -> str:
    say("First a run without faults: 2 nodes of 2 workers.")
    for node in ("node-a", "node-b"):
        job.start(node)
    return final_weights(job)


def disturbed(job: LocalJob, client: JobClient) -> str:
    say("Now the same job on 3 nodes: two train, and one is a spare.")
    for node in ("node-a", "node-b", "node-c"):
        job.start(node)
    job.until_warm()
    job.expect("saved")

    node = client.status()["seats"][1]["node"]
    say(f"SIGKILL to one worker on {node}.")
    job.workers_on(node)[0].kill()
    job.expect("resuming at")
    job.expect("saved")

    node = client.status()["seats"][0]["node"]
    say(f"SIGKILL to every process on {node}, which has rank 0 and hosts the workers' store.")
    job.kill_node(node)
    job.expect("resuming at")
    return final_weights(job)


def main() -> int:
    weights = []
    with tempfile.TemporaryDirectory() as folder, LocalEtcd(Path(folder, "etcd")) as etcd:
        for story, pause in ((undisturbed, 0.0), (disturbed, 0.05)):
            job = LocalJob(
                Path(folder, story.__name__),
                [TRAIN, "--steps", 600, "--save-every", 40, "--pause", pause],
                endpoint=etcd.endpoint,
                seats=2,
                workers=2,
                on_line=show,
            )
            try:
                with contextlib.closing(job):
                    weights.append(story(job, JobClient(etcd.endpoint, story.__name__)))
            except JobError:
                sys.exit("\n".join([*job.lines, "The job did not do what the demo expects."]))
    same = weights[0] == weights[1]
    say("The weights are bit-identical." if same else "The weights DIFFER.")
    print(f"    without faults   {weights[0]}\n    after two kills  {weights[1]}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
