"""An etcd lease that is replaced by a new one if it has expired."""

import asyncio
import contextlib
import math

from rendezvous.store import Store, StoreError
from rendezvous.util.aio import now, within

LONGEST = 365 * 24 * 3600
RELEASE_WAIT = 1.0


class Lease:
    def __init__(self, store: Store, seconds: float) -> None:
        self._store = store
        self._refreshing = asyncio.Lock()
        self.seconds = math.ceil(min(seconds, LONGEST))
        self.id = 0
        # When the last successful renewal was sent. etcd's countdown began no earlier than this.
        self.renewed_at = -math.inf

    @property
    def silence(self) -> float:
        return now() - self.renewed_at

    async def refresh(self) -> bool:
        """Renew the lease and return True, or take a new one and return False."""
        async with self._refreshing:
            sent_at = now()
            is_held = bool(self.id) and await self._store.renew(self.id)
            if not is_held:
                self.id = await self._store.grant(self.seconds)
            self.renewed_at = sent_at
            return is_held

    async def release(self) -> None:
        """Revoke the lease. If the store does not answer soon, the lease is left to expire."""
        if self.id:
            with contextlib.suppress(StoreError):
                await within(RELEASE_WAIT, self._store.revoke(self.id))
