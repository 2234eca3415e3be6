"""A lease that is taken again if it has ended."""

import asyncio
import contextlib
import math

from rendezvous.store import Store, StoreError
from rendezvous.util.aio import within

LONGEST = 365 * 24 * 3600
RELEASE_WAIT = 1.0


class Lease:
    def __init__(self, store: Store, seconds: float) -> None:
        self._store = store
        self._refreshing = asyncio.Lock()
        self.seconds = math.ceil(min(seconds, LONGEST))
        self.id = 0

    async def refresh(self) -> bool:
        """Renew the lease and return True, or take a new one and return False."""
        async with self._refreshing:
            if self.id and await self._store.renew(self.id):
                return True
            self.id = await self._store.grant(self.seconds)
            return False

    async def release(self) -> None:
        """End it now if the store answers soon. Otherwise it ends by itself."""
        if self.id:
            with contextlib.suppress(StoreError):
                await within(RELEASE_WAIT, self._store.revoke(self.id))
