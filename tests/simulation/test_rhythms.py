"""`timeouts.hang: auto` in seeded jobs whose steps and pauses vary a hundredfold.

SIMULATED_JOBS=10000 runs more jobs, and SEED=n runs one.
"""

import os
import random

from rendezvous.core import rhythm
from tests.simulation.rhythms import RhythmicJob

JOBS = int(os.environ.get("SIMULATED_JOBS", 500))
EVIDENCE = {"link": "collective", "sleep": "idle", "gpu": "gpu"}


def broken_promise(job):
    outcome = job.run()
    if outcome.needless and not job.has_snapshots:
        return f"a job without snapshots was restarted for {dict(outcome.needless)}"
    idle_kinds = {habit.kind for habit, _ in job.habits if habit.uses == "nothing"}
    if any(times > 1 or kind not in idle_kinds for kind, times in outcome.needless.items()):
        return f"a job was restarted for {dict(outcome.needless)}"

    learned = job.job.rhythm
    # The job has to come through a long pause of the same kind before it may wait longer.
    if learned.longest_idle and not idle_kinds:
        return f"a job with no idle pause has learned one of {learned.longest_idle} s"
    if learned.longest_collective and not any(h.uses == "collective" for h, _ in job.habits):
        return f"a job with no long collective has learned one of {learned.longest_collective} s"
    limit = rhythm.limit(learned, EVIDENCE.get(job.hang, "stopped"))
    is_left_alone = job.hang == "sleep" and not job.has_snapshots
    seconds = outcome.stalled_after if is_left_alone else outcome.ended_after
    if not limit <= seconds <= 1.1 * limit + rhythm.unusual_after(learned) + 4:
        return f"a hang ({job.hang}) with a limit of {limit:.0f} s took {seconds:.0f} s"
    return None


def test_no_job_is_restarted_needlessly_more_than_it_can_afford_and_every_hang_is_noticed():
    seeds = [int(os.environ["SEED"])] if "SEED" in os.environ else range(JOBS)
    broken = {seed: broken_promise(RhythmicJob(random.Random(seed))) for seed in seeds}
    assert {seed: promise for seed, promise in broken.items() if promise} == {}
