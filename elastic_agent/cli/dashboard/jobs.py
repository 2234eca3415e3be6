"""What the dashboard knows of the jobs in an etcd.

An etcd gathers thousands of jobs that have ended. Each is read once, and again only when a watch
shows that one of its keys has changed. So a look at all jobs costs little more than the live ones.
"""

import asyncio
import math
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

from elastic_agent.cli.dashboard.metrics import Families, families
from elastic_agent.client import views
from elastic_agent.client.history import history, summary_json
from elastic_agent.client.reading import job_ids, read_earlier_run, read_run_summaries, read_view
from elastic_agent.client.views import Json, View
from rendezvous.errors import RecordError
from rendezvous.keys import Keys
from rendezvous.settings import Settings
from rendezvous.store import StoreError

# An abandoned job's records stand still while its time with no agent grows. It is read again when
# that time has grown by this share.
DOWN_TIME_ERROR = 0.01


@dataclass(frozen=True)
class Summary:
    row: Json  # of the list of jobs
    metrics: Families = field(default_factory=dict)
    expires: float = math.inf  # on the wall clock, unless the job changes before that


class Jobs:
    """Use it from one event loop. Its methods raise `StoreError` if etcd does not answer."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._keys = settings, settings.keys
        self._store = settings.open_store()
        self._summaries: dict[str, Summary | None] = {}  # None if it has to be read
        self._changed: set[str] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._reading = asyncio.Lock()

    async def view(self, job_id: str) -> View | None:
        return await read_view(self._store, self._keys_of(job_id))

    async def earlier_runs(self, job_id: str) -> list[Json]:
        """A row for each earlier run of the job, newest first."""
        found = await read_run_summaries(self._store, self._keys_of(job_id))
        return [summary_json(one) | {"number": n} for n, one in reversed(found.items()) if one]

    async def earlier_run(self, job_id: str, number: int) -> Json | None:
        return await read_earlier_run(self._store, self._keys_of(job_id), number)

    async def summary(self, job_id: str) -> Summary | None:
        try:
            view = await self.view(job_id)
        except RecordError as error:
            return Summary({"job": job_id, "phase": "unreadable", "reason": str(error)})
        return _summarize(view, time.time()) if view else None

    async def summaries(self) -> list[Summary]:
        # Even with nothing to read again, it must show whether etcd still answers.
        revision = (await self._store.read(self._keys.job)).revision
        async with self._reading:
            if self._watcher is None or self._watcher.done():
                self._summaries = dict.fromkeys(await job_ids(self._store, self._keys))
                self._watcher = asyncio.create_task(self._watch(revision))
            self._summaries |= dict.fromkeys(self._changed)
            self._changed.clear()
            for job_id, known in list(self._summaries.items()):
                if known and time.time() < known.expires:
                    continue
                if summary := await self.summary(job_id):
                    self._summaries[job_id] = summary
                else:
                    del self._summaries[job_id]
            return [summary for summary in self._summaries.values() if summary]

    def _keys_of(self, job_id: str) -> Keys:
        return replace(self._settings, job_id=job_id).keys

    async def _watch(self, revision: int) -> None:
        """It ends if changes may have been missed, and all jobs are then read again."""
        with suppress(StoreError):
            async with aclosing(self._store.watch(self._keys.all_jobs, after=revision)) as changes:
                async for entries in changes:
                    self._changed.update(self._keys.job_id_in(entry.key) for entry in entries)


def _summarize(view: View, now: float) -> Summary:
    status, told = views.status(view), history(view, now)
    row = {name: status[name] for name in ("job", "round", "size", "reason")}
    is_stalled = view.phase == "running" and view.job.is_stalled
    row |= {"phase": "stalled" if is_stalled else view.phase, "goodput": told["goodput"]}
    expires = math.inf if view.job.verdict or view.phase == "stopped" else now
    if view.phase == "abandoned":
        expires += DOWN_TIME_ERROR * told["account"]["down"]
    return Summary(row, families(status, told), expires)
