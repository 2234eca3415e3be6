"""An agent's copy of the exclusions, and the writes that repair the job when etcd loses data."""

import logging

from rendezvous.core import sharing, store_loss
from rendezvous.keys import Keys
from rendezvous.records.job import Delivered, Job
from rendezvous.records.nodes import Exclusion
from rendezvous.store import Change, Delete, Put, ReadResult, Store, write_in_batches

log = logging.getLogger(__name__)


class Backup:
    def __init__(self, store: Store, keys: Keys) -> None:
        self._store, self._keys = store, keys
        self._copy = ReadResult(0, {})
        self._version = 0
        self.is_stale = True  # the member's next read must include the exclusions

    @property
    def exclusions(self) -> list[Exclusion]:
        return [e for key in self._copy.entries if (e := self._copy.readable(key, Exclusion))]

    def update(self, job: Job, found: ReadResult) -> bool:
        """Refresh the copy of the exclusions. Return False if they must first be read again."""
        if self.is_stale:
            entries = {key: found.entries[key] for key in found.under(self._keys.exclusions)}
            self._version, self._copy = job.changes.exclusions, ReadResult(found.revision, entries)
        self.is_stale = self._version != job.changes.exclusions
        return not self.is_stale

    async def restore(self, known: Job, stored: Job | None, revision: int, record: Put) -> None:
        """Write `known` and the exclusions back, unless the job's key has changed since `revision`.

        The agent's own `record` is written too, or a newcomer would think the run abandoned.
        """
        keys, guard = self._keys, {self._keys.job: revision}
        there, copy = await self._store.read(keys.exclusions), self._copy.entries
        repairs: list[Change] = [
            Put(key, sharing.after_data_loss(exclusion).encode())
            for key, entry in copy.items()
            if there.value_of(key) != entry.value
            and (exclusion := self._copy.readable(key, Exclusion))
        ]
        if not self.is_stale:
            repairs += map(Delete, there.entries.keys() - copy.keys())
        await write_in_batches(self._store, repairs, guard)

        stale = {keys.election, *keys.of_one_run} - {keys.delivered}
        if stored is None or stored.run == known.run:
            stale -= {keys.events, keys.all_progress, keys.recipes, keys.requests}
        changes: list[Change] = [
            Put(keys.job, store_loss.restored(known, stored).encode()),
            Put(keys.delivered, Delivered(events=known.changes.events).encode()),
            record,
            *map(Delete, sorted(stale)),
        ]
        if await self._store.write(changes, guard):
            log.warning(
                "the job's record in etcd was missing, corrupt or out of date. This agent has put "
                "back its copy, of round %d.",
                known.round,
            )
