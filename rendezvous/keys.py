"""Where a job's records live. A key that ends in a slash stands for all the keys under it.

The keys are part of the stored format, so some differ from their names in the code.
"""

from urllib.parse import quote, unquote


def _segment(name: str) -> str:
    return quote(name, safe="", errors="surrogateescape")


class Keys:
    def __init__(self, prefix: str, job_id: str) -> None:
        self.job_id = job_id
        self.all_jobs = f"{prefix.rstrip('/')}/"
        self.root = f"{self.all_jobs}{_segment(job_id)}/"
        # No job id can collide with the "@" folders, because an "@" in an id is percent-encoded.
        self.shared_exclusions = self.all_jobs + "@shared/excluded/"
        # Earlier runs are outside `root`, because the arbiter reads and watches all of `root`.
        self.archive = f"{self.all_jobs}@archive/{_segment(job_id)}/"
        self.run_summaries = self.archive + "summaries/"
        self.archive_lock = self.root + "archiving"
        self.job = self.root + "job"
        self.election = self.root + "arbiter"
        self.wait_reason = self.root + "progress"
        self.recent = self.root + "recent"
        self.last_seen = self.root + "last-seen"
        self.delivered = self.root + "delivered"
        self.provider_problem = self.root + "trouble"
        self.oom_query = self.root + "inquiry"
        self.membership = self.root + "census"
        self.takeover = self.root + "takeover"  # the takeover that started this etcd
        self.later_takeover = self.root + "later-takeover"  # a takeover that supersedes this etcd
        self.members = self.root + "members/"
        self.nodes = self.root + "nodes/"
        self.seats = self.root + "seats/"
        self.claims = self.root + "claims/"
        self.reports = self.root + "reports/"
        self.challenges = self.root + "challenges/"
        self.exclusions = self.root + "excluded/"
        self.events = self.root + "events/"
        self.requests = self.root + "requests/"
        self.recipes = self.root + "recipes/"
        self.all_informed = self.root + "informed/"
        self.all_partners = self.root + "partners/"
        self.all_progress = self.root + "pulses/"
        # The keys that a requeue deletes.
        self.of_one_allocation = (
            self.seats,
            self.reports,
            self.challenges,
            self.recipes,
            self.requests,
            self.all_informed,
            self.all_partners,
            self.wait_reason,
            self.provider_problem,
            self.oom_query,
        )
        # The keys that a new run deletes. Exclusions outlive a run, the new arbiter deletes the old
        # node records, and the other keys expire with their leases.
        self.of_one_run = (
            *self.of_one_allocation,
            self.events,
            self.all_progress,
            self.delivered,
            self.last_seen,
        )

    def member(self, agent: str) -> str:
        return self.members + _segment(agent)

    def node(self, node: str) -> str:
        return self.nodes + _segment(node)

    def seat(self, agent: str) -> str:
        return self.seats + _segment(agent)

    def claim(self, seat: int) -> str:
        return f"{self.claims}{seat}"

    def report(self, agent: str) -> str:
        return self.reports + _segment(agent)

    def challenge(self, agent: str) -> str:
        return self.challenges + _segment(agent)

    def exclusion(self, node: str) -> str:
        return self.exclusions + _segment(node)

    def shared_exclusion(self, node: str) -> str:
        return self.shared_exclusions + _segment(node)

    def request(self, name: str) -> str:
        return self.requests + _segment(name)

    def partners(self, agent: str) -> str:
        return self.all_partners + _segment(agent)

    def informed(self, node: str, starter: str) -> str:
        return self.all_informed + _segment(f"{node} {starter}")

    def recipe(self, name: str) -> str:
        return self.recipes + _segment(name)

    def round_progress(self, round_: int) -> str:
        return f"{self.all_progress}{round_:010d}"

    def event(self, number: int) -> str:
        return f"{self.events}{number:010d}"

    def run_summary(self, number: int) -> str:
        return f"{self.run_summaries}{number:010d}"

    def archived_run(self, number: int) -> str:
        return f"{self.archive}runs/{number:010d}"

    def job_id_in(self, key: str) -> str:
        """The id of the job that a key under `all_jobs` belongs to."""
        return unquote(key.removeprefix(self.all_jobs).partition("/")[0])

    @staticmethod
    def split(key: str) -> tuple[str, str]:
        """Return the folder that `key` is in, and the name that it was made from."""
        folder, _, name = key.rpartition("/")
        return folder + "/", unquote(name)
