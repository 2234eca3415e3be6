"""Reads jobs from a store that is open, for `JobClient` and the dashboard."""

import contextlib
from collections.abc import Iterator

from elastic_agent.client.views import View
from rendezvous.arbiter.roster import Roster
from rendezvous.errors import ResilientError
from rendezvous.keys import Keys
from rendezvous.records import Election, Job, Presence
from rendezvous.store import RefusedError, Store, StoreError, read_until
from rendezvous.util.aio import within

# A job with live agents elects an arbiter within about this time.
ELECTION_WAIT = 1.5
# etcd goes through all later keys for each page, so small pages would take quadratic time.
KEYS_IN_A_PAGE = 2000


async def job_ids(store: Store, keys: Keys) -> list[str]:
    """Each page of keys begins with a new job, so the many keys of a large one are passed over."""
    top, found = keys.all_jobs, set[str]()
    last = top + "\0"
    while page := await store.keys_after(top, last, KEYS_IN_A_PAGE):
        name, slash, _ = page[-1].removeprefix(top).partition("/")
        last = top + name + slash
        page += (await store.read(last + "job")).entries
        found |= {keys.job_id_in(k) for k in page if k.removeprefix(top).partition("/")[2] == "job"}
    return sorted(found)


async def read_view(store: Store, keys: Keys) -> View | None:
    """Return None if there is no such job. Raises `RecordError` if its record is unreadable."""
    roster = Roster(store, keys)
    await roster.load()
    job = roster.one(Job)
    if job and not job.verdict and roster.all(Presence) and not roster.one(Election):
        await within(ELECTION_WAIT, read_until(store, keys.election, wanted=lambda f: f.entries))
        await roster.load()
    if keys.job in roster.unreadable:
        raise roster.unreadable[keys.job]
    return View(keys.job_id, job, roster) if (job := roster.one(Job)) else None


@contextlib.contextmanager
def explaining_store_errors() -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise ResilientError(f"{error}.") from None
    except StoreError as error:
        raise ResilientError(f"{error}. Check --rdzv-endpoint, and that etcd is running.") from None
