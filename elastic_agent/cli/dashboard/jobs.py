"""The dashboard's cache of the jobs in an etcd.

An etcd gathers thousands of ended jobs. Each is read once, and again only when a watch shows that
one of its keys has changed. So listing all jobs costs little more than reading the live ones.
"""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import aclosing, suppress

from elastic_agent.cli.dashboard.metrics import families
from elastic_agent.client import views
from elastic_agent.client.history import history
from elastic_agent.client.reading import describe_jobs, job_ids
from elastic_agent.client.views import Json, View
from rendezvous.settings import Settings
from rendezvous.store import StoreError

# An abandoned job's records do not change, but its time with no agent grows. The job is read again
# when that time has grown by this share.
DOWN_TIME_ERROR = 0.01


class Jobs:
    """For use from one event loop. The methods raise `StoreError` if etcd does not answer."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, settings.open_store()
        self._summaries: dict[str, Json] = {}
        self._changed: set[str] = set()  # the jobs that must be read again
        self._watcher: asyncio.Task[None] | None = None
        self._reading = asyncio.Lock()

    async def read(self, ids: Iterable[str]) -> dict[str, Json]:
        """Return these jobs' summaries, without the cache."""
        return await describe_jobs(self.store, self.settings, ids, _summarize)

    async def summaries(self) -> dict[str, Json]:
        """Return every job's summary, by id."""
        # This read also shows whether etcd still answers, when every job is in the cache.
        revision = (await self.store.read(self.settings.keys.job)).revision
        async with self._reading:
            if self._watcher is None or self._watcher.done():
                self._summaries = {}
                self._changed = set(await job_ids(self.store, self.settings.keys))
                self._watcher = asyncio.create_task(self._watch(revision))
            now, due, self._changed = time.time(), self._changed, set()
            due |= {
                job for job, one in self._summaries.items() if one.get("expires", math.inf) <= now
            }
            try:
                fresh = await self.read(sorted(due))
            except StoreError:
                self._changed |= due
                raise
            self._summaries = {j: s for j, s in self._summaries.items() if j not in due} | fresh
            return self._summaries

    async def _watch(self, revision: int) -> None:
        """Ends when changes may have been missed. `summaries` then reads all jobs again."""
        keys = self.settings.keys
        with suppress(StoreError):
            async with aclosing(self.store.watch(keys.all_jobs, after=revision)) as changes:
                async for entries in changes:
                    self._changed.update(keys.job_id_in(entry.key) for entry in entries)


def _summarize(view: View) -> Json:
    """The job's row in the list, with its `metrics`. `expires` is when to read the job again."""
    now = time.time()
    status, past = views.status(view), history(view, now)
    expires = math.inf if view.job.verdict or view.phase == "stopped" else now
    if view.phase == "abandoned":
        expires += DOWN_TIME_ERROR * past["account"]["down"]
    return {name: status[name] for name in ("job", "round", "size", "reason")} | {
        "phase": "stalled" if view.phase == "running" and view.job.is_stalled else view.phase,
        "goodput": past["goodput"],
        "metrics": families(status, past),
        "expires": expires,
    }
