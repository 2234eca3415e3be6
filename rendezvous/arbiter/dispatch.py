"""The arbiter's dealings with the outside. Each runs beside the decisions, and delays none.

What has been done is recorded in the store afterwards, so a successor repeats at most the last.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import tenacity

from rendezvous.arbiter.arbiter import Office
from rendezvous.core import replacements
from rendezvous.errors import ProviderError
from rendezvous.records import Delivered, Event, Job, Request, Trouble
from rendezvous.store import Change, Delete, Put, persistently
from rendezvous.util.aio import within

log = logging.getLogger(__name__)

TEND_EVERY = 30.0


async def deliver_events(notify: Callable[[Job, Event], Awaitable[None]], office: Office) -> None:
    roster, done = office.roster, 0

    def next_event() -> Event | None:
        after = max(done, (roster.one(Delivered) or Delivered(events=0)).events)
        pending = (event for event in roster.all(Event).values() if event.number > after)
        return min(pending, key=lambda event: event.number, default=None)

    while True:
        await roster.changed.until(lambda: office.job and next_event())
        job, event = office.job, next_event()
        assert job and event
        await notify(job, event)
        done = event.number
        cursor = Put(office.keys.delivered, Delivered(events=done).encode())
        await persistently(office.write)([cursor], {})


class Provider(Protocol):
    """Gets new nodes. Its methods end in bounded time, and may raise `ProviderError`."""

    async def shun(self, nodes: Sequence[str]) -> None:
        """Keep new agents off exactly these nodes. It is also called now and then."""

    async def fulfil(self, job: Job, request: Request) -> None:
        """It may be called again with a request that it has already served."""


async def serve_requests(provider: Provider, office: Office) -> None:
    def business() -> tuple[list[str], list[str]] | None:
        if (job := office.job) is None or job.verdict:
            return None
        gang = office.roster.gang(job)
        if not (job.tasks or gang.excluded):
            return None  # It may have been begun in an empty etcd, and be about to give way.
        return replacements.shunned(gang), [name for name, r in gang.requests.items() if not r.done]

    async def report(problem: str | None) -> None:
        trouble = Trouble(problem=problem) if problem else None
        if trouble != office.roster.one(Trouble):
            if problem:
                log.error("%s. The job goes on with its spares.", problem)
            key = office.keys.trouble
            change: Change = Put(key, trouble.encode()) if trouble else Delete(key)
            await persistently(office.write)([change], {})

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ProviderError),
        wait=tenacity.wait_exponential(min=1, max=60),
    )
    async def serve() -> list[str]:
        await office.roster.changed.until(business)
        shunned, names = business() or ([], [])
        try:
            await provider.shun(shunned)
            outcomes = await asyncio.gather(
                *(_fulfil(provider, office, name) for name in names[:16]), return_exceptions=True
            )
            for error in filter(None, outcomes):
                raise error
        except ProviderError as error:
            await report(str(error))
            raise
        await report(None)
        return shunned

    while True:
        served: tuple[list[str], list[str]] = (await serve(), [])
        await within(TEND_EVERY, office.roster.changed.until(lambda: business() != served))  # noqa: B023


async def _fulfil(provider: Provider, office: Office, name: str) -> None:
    roster, key = office.roster, office.keys.request(name)
    job, request = office.job, roster.all(Request).get(name)
    if not (job and request):
        return
    await provider.fulfil(job, request)
    # Its suspicion may lapse meanwhile, which must neither be undone nor have it served again.
    while (latest := roster.all(Request).get(name)) and latest.round == request.round:
        if latest.done:
            return
        revision = roster.revision_of(key)
        await persistently(office.write)(
            [Put(key, latest.but(done=True).encode())], {key: revision}
        )
        await roster.changed.until(lambda: roster.revision_of(key) != revision)  # noqa: B023
