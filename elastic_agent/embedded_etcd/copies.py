"""Saves a `JobCopy` with the scheduler, and fills a new etcd from that copy."""

import asyncio
import contextlib
import logging
from functools import partial

from elastic_agent.embedded_etcd.supervisor import Fill
from elastic_agent.platforms.plain import Platform
from rendezvous.embedded.job_copy import JobCopy
from rendezvous.embedded.locator import EtcdLocator
from rendezvous.errors import ProviderError
from rendezvous.records.job import Job
from rendezvous.settings import Settings
from rendezvous.store import ReadResult, StoreError, read_until
from rendezvous.util.aio import race, within

log = logging.getLogger(__name__)

RETRY_AFTER = 5.0
LAST_SAVE_WAIT = 5.0
# Save at least this often: if all agents are killed, the time since then counts as downtime.
SAVE_EVERY = 120.0


class Copies:
    def __init__(self, scheduler: Platform, settings: Settings, handle: str) -> None:
        self._scheduler, self._settings, self._keys = scheduler, settings, settings.keys
        self._handle = handle
        self._saving = asyncio.Lock()
        self._has_warned = False

    async def first_contents(self) -> Fill | None:
        try:
            copy, settings = await self._scheduler.load_copy(), self._settings
            ours = (settings.job_id, settings.submission)
            if copy is None or (copy.job_id, copy.job.spec.submission) != ours:
                return None
            if copy.job.verdict and self._handle and copy.saved_by == self._handle:
                return None  # This container saw the job end, and is launching it again.
            ended = await self._scheduler.ended(copy.seats)
        except ProviderError as error:
            self._warn(error)
            return None
        log.info(
            "the embedded etcd starts from the scheduler's copy of the job's record, from round "
            "%d.",
            copy.job.round,
        )
        return partial(copy.write, keys=self._keys, ended=ended)

    async def keep_current(self, locator: EtcdLocator) -> None:
        """Save a copy at each stage of the job while this agent runs etcd. Runs until cancelled."""

        def stage_of(found: ReadResult) -> object:
            job = found.readable(self._keys.job, Job)
            is_worth_saving = job and job.layout.tasks and not job.data_loss.restoring
            return (job.run, job.stage, job.changes.exclusions) if job and is_worth_saving else None

        async def next_stage(after: object) -> ReadResult:
            return await read_until(
                locator.store,
                self._keys.job,
                wanted=lambda found: stage_of(found) and stage_of(found) != after,
            )

        async def save_each_stage() -> None:
            saved: object = None
            while True:
                await within(SAVE_EVERY, next_stage(saved))
                found = await next_stage(None)
                if await self._save(locator, is_suspended=False):
                    saved = stage_of(found)
                else:
                    await asyncio.sleep(RETRY_AFTER)

        while True:
            await locator.changed.until(lambda: locator.runs_etcd)
            await race(save_each_stage(), locator.changed.until(lambda: not locator.runs_etcd))

    async def save_last(self, locator: EtcdLocator) -> None:
        async def save() -> None:
            with contextlib.suppress(ProviderError):
                await self._save(locator, is_suspended=await self._scheduler.is_suspended())

        await within(LAST_SAVE_WAIT, save())

    async def _save(self, locator: EtcdLocator, *, is_suspended: bool) -> bool:
        async with self._saving:  # Otherwise an older copy could overwrite a newer one.
            try:
                copy = await JobCopy.read(locator.store, self._keys, is_suspended=is_suspended)
                if copy and copy.job.layout.tasks:
                    await self._scheduler.save_copy(copy.replace(saved_by=self._handle))
            except StoreError:
                return False
            except ProviderError as error:
                self._warn(error)
                return False
        return True

    def _warn(self, error: ProviderError) -> None:
        if not self._has_warned:
            log.warning("if all agents end together, the job will begin at restart 0: %s.", error)
        self._has_warned = True
