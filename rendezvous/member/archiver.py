"""Archives a job's last run, for the agent that begins the next run."""

import logging
import time
from collections.abc import Awaitable, Callable

from rendezvous import archive
from rendezvous.keys import Keys
from rendezvous.records.agents import AgentRecord, Claim
from rendezvous.records.job import Job
from rendezvous.store import Change, Delete, Put, ReadResult, RefusedError, Store, StoreError

log = logging.getLogger(__name__)

# If the agent that holds the lock dies, the other agents wait this many seconds at most.
LOCK_SECONDS = 5
MAX_ATTEMPTS = 5


class Archiver:
    """Copies the last run's history under a lock, so that only one agent does so at a time.

    All agents of a launch arrive together, and a history may be a megabyte. The lock only saves
    load: the write that begins a run is guarded by the job's record, so only one can succeed.
    """

    def __init__(self, store: Store, keys: Keys, me: AgentRecord) -> None:
        self._store, self._keys = store, keys
        self._claim = Claim(agent=me.agent, node=me.node).encode()
        self._failures = 0

    async def lock(self, found: ReadResult) -> bool:
        """Take the lock. Return False if it is held, or the job has changed since `found`."""
        keys = self._keys
        if keys.archive_lock in found.entries:
            return found.value_of(keys.archive_lock) == self._claim
        lock = Put(keys.archive_lock, self._claim, await self._store.grant(LOCK_SECONDS))
        expect = {key: found.revision_of(key) for key in (keys.job, keys.archive_lock)}
        return await self._store.write([lock], expect) is not None

    async def replace_run(
        self, last: Job, begin: Callable[[list[Change]], Awaitable[bool]]
    ) -> bool:
        """Call `begin` with the changes that archive `last`, and return its result.

        A launch matters more than the history. So if etcd refuses the archive, or keeps failing to
        take it, the new run begins without it.
        """
        keys = self._keys
        unlock: list[Change] = [Delete(keys.archive_lock)]
        try:
            found = await self._store.read(*archive.keys_to_read(keys))
            return await begin([*archive.changes_for(keys, last, found, time.time()), *unlock])
        except StoreError as error:
            self._failures += 1
            if self._failures < MAX_ATTEMPTS and not isinstance(error, RefusedError):
                raise
            has_begun = await begin(unlock)
            if has_begun:
                log.warning("the history of job %s's last run is lost: %s.", keys.job_id, error)
            return has_begun
