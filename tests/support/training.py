import re
from collections import Counter
from pathlib import Path

from tests.support.cluster import until
from tests.support.observed import history

TRAINEE = Path(__file__).with_name("trainee.py")
COUNTER = Path(__file__).with_name("counter.py")


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


class Training:
    """A cluster whose workers run `trainee.py`, or else `counter.py`."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.round = 0
        self._excused = Counter()

    def prepare(self, *flags, script=TRAINEE, seats=2, workers=1, **policy):
        cluster = self.cluster
        cluster.size, cluster.workers, cluster.script = seats, workers, [script, *flags]
        cluster.policy(max_restarts="unlimited", placement={"reuse_after": 0}, **policy)

    def start(self, *flags, **options):
        self.prepare(*flags, **options)
        self.cluster.start_in_order(*(f"node{seat}" for seat in range(self.cluster.size)))
        self.ranks = self.next_round()
        return self

    def until_warm(self):
        def are_warm():
            status = self.cluster.status()
            return all(agent["warm"] for agent in status["seats"] + status["spares"])

        until(are_warm, "warm starts")

    def committed(self, round_=None):
        commits = self.cluster.journal("committed")
        return max((c.step for c in commits if round_ in (None, c.round)), default=0)

    def next_round(self, skipping=0):
        """Wait until every rank has entered it and made some steps. Return them by rank."""
        cluster, self.round = self.cluster, self.round + 1 + skipping

        def is_training():
            assert any(agent.is_running for agent in cluster.agents), "the job has ended"
            commits = [c for c in cluster.journal("committed") if c.round >= self.round]
            assert all(c.round == self.round for c in commits), "there was one restart too many"
            return sum(c.since == 3 for c in commits) == cluster.size * cluster.workers

        until(is_training, f"round {self.round}")
        entries = [entry for entry in cluster.journal("entered") if entry.round == self.round]
        return sorted(entries, key=lambda entry: entry.rank)

    def order(self, rank, moment, code):
        self.cluster.write(f"orders/{rank}-{moment}", code)

    def shorten_timeouts(self, seconds):
        """Not from the start, when one rank may be that late on a busy machine."""
        done = len(self.cluster.journal("shortened"))
        for entry in self.ranks:
            self.order(entry.rank, "pause", f"set_timeouts({seconds}); note('shortened')")
        self.cluster.until_noted("shortened", done + len(self.ranks))

    def restarts(self, skipping=0):
        """Wait for the next round, and return the step that all its ranks have restored."""
        self.ranks = self.next_round(skipping)
        [step] = {entry.step for entry in self.ranks}
        return step

    def until_complete(self):
        """Wait until a snapshot of this round has its copies, which a third one shows."""
        taken = len(self.cluster.journal("snapshot"))
        self.cluster.until_noted("snapshot", taken + 3 * len(self.ranks))

    def holder(self, node):
        [holder] = [p for p in self.cluster.on(node).family() if p.name() == "resilient-hold"]
        return holder

    def recovers(self, *, replaced, skipping=0):
        """Only those ranks get new processes, and at most one committed step is done again."""
        before, round_ = self.ranks, self.round
        step = self.restarts(skipping)
        assert {
            new.rank for old, new in zip(before, self.ranks, strict=True) if old.pid != new.pid
        } == {*replaced, *self._newly_stuck_in_gloo()}
        assert step >= self.committed(round_) - 1

    def _newly_stuck_in_gloo(self):
        """Nothing wakes a send of gloo's that has met a closed socket. No other has an excuse."""
        if "nccl" in self.cluster.script:
            return []
        output = "".join(agent.output for agent in self.cluster.agents)
        stuck = Counter(map(int, re.findall(r"rank (\d) was stuck at \S*/torch/", output)))
        new, self._excused = stuck - self._excused, stuck
        return new

    def cause(self):
        """Of the last restart."""
        return history(self.cluster)["rounds"][-2]["cause"]

    def resumes(self):
        """What the check has made of each round's resume."""
        return [entry["resumed"] for entry in history(self.cluster)["rounds"]]

    def results(self):
        self.cluster.write("last", str(self.committed() + 20))
        self.cluster.finish()
        ended = self.cluster.journal("ended")
        assert len(ended) == self.cluster.size * self.cluster.workers
        assert "inexact" not in self.resumes()
        return [entry.weights for entry in ended], [entry.undisturbed for entry in ended]

    def ends_as_if_undisturbed(self):
        weights, undisturbed = self.results()
        assert weights == undisturbed
