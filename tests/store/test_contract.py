"""What the protocol asks of a store, of each one."""

import asyncio
import contextlib
import uuid

import pytest

from rendezvous.keys import Keys
from rendezvous.store import MAX_CHANGES, Delete, LeaseLostError, Put, StoreError, read_until
from rendezvous.store.memory import MemoryStore
from rendezvous.util.aio import within
from tests.support.etcd import settings_for


def on_every_store(test):
    """The test gets a store, and a folder of its own."""

    @pytest.mark.parametrize("kind", ["memory", "gateway", "grpc"])
    def run(kind, etcd):
        async def main():
            store = MemoryStore(history=8)
            if kind != "memory":
                store = settings_for(etcd.endpoint, transport=kind).open_store()
            with contextlib.closing(store):
                assert await within(60, test(store, f"/{uuid.uuid4()}/"))

        asyncio.run(main())

    return run


async def values(store, *keys, **options):
    return {key: e.value for key, e in (await store.read(*keys, **options)).entries.items()}


@on_every_store
async def test_any_bytes_are_read_back_with_the_revision_of_their_write(store, at):
    revision = await store.write([Put(at + "é", bytes(range(256))), Put(at + "empty", b"")], {})
    found = await store.read(at)
    assert found.revision >= revision == found.revision_of(at + "é")
    assert await values(store, at) == {at + "é": bytes(range(256)), at + "empty": b""}


@on_every_store
async def test_only_a_key_that_ends_in_a_slash_stands_for_others(store, at):
    await store.write([Put(at + key, b"") for key in ("a", "ab", "a/1", "a/2", "a0")], {})
    assert await values(store, at + "a") == {at + "a": b""}
    assert sorted(await values(store, at + "a/")) == [at + "a/1", at + "a/2"]
    assert sorted(await values(store, at + "a/", at + "ab", limit=1)) == [at + "a/1", at + "ab"]
    assert await store.keys_after(at, at + "a", 1) == [at + "a/1"]
    assert await store.keys_after(at, at + "a/", 9) == [at + "a0", at + "ab"]
    assert await store.keys_after(at, at + "ab", 9) == []
    await store.write([Delete(at + "a/")], {})
    assert sorted(await values(store, at)) == [at + "a", at + "a0", at + "ab"]


@on_every_store
async def test_a_job_never_sees_the_keys_of_one_with_a_like_name(store, at):
    names = ["a", "a/b", "ab", "a%2Fb", "a/", "a b", 'a"', "..", "a/job"]
    await store.write([Put(Keys(at, name).job, name.encode()) for name in names], {})
    for name in names:
        assert list((await values(store, Keys(at, name).root)).values()) == [name.encode()]


@on_every_store
async def test_a_write_applies_whole_and_only_if_every_expectation_holds(store, at):
    a, b = at + "a", at + "b"
    revision = await store.write([Put(a, b"1")], {a: 0})
    for wrong in ({a: 0}, {a: revision + 1}, {a: b"2"}, {b: b""}, {a: revision, b: revision}):
        assert await store.write([Delete(a), Put(b, b"2")], wrong) is None
    assert await values(store, at) == {a: b"1"}
    assert await store.write([Delete(a), Put(b, b"2")], {a: b"1", b: 0})
    assert await values(store, at) == {b: b"2"}


@on_every_store
async def test_of_many_that_race_one_wins(store, at):
    writes = (store.write([Put(at + "k", b"%d" % n)], {at + "k": 0}) for n in range(20))
    assert sum(map(bool, await asyncio.gather(*writes))) == 1


@on_every_store
async def test_a_transaction_has_a_limit(store, at):
    puts = [Put(f"{at}{n}", b"") for n in range(MAX_CHANGES + 1)]
    with pytest.raises(StoreError, match="too many operations"):
        await store.write(puts, {})
    assert await store.write(puts[1:], {})


@on_every_store
async def test_a_watch_has_the_past_and_the_future_in_order(store, at):
    first = await store.write([Put(at + "a/1", b"before")], {})
    await store.write([Put(at + "a/1", b"past"), Put(at + "other", b"")], {})
    async with contextlib.aclosing(store.watch(at + "a/", at + "b", after=first)) as changes:
        assert [entry.value for entry in await anext(changes)] == [b"past"]
        revision = await store.write([Delete(at + "a/1")], {})
        [entry] = await anext(changes)
        assert (entry.key, entry.value, entry.revision) == (at + "a/1", None, revision)
        await store.write([Put(at + "b", b"x" * 500_000)], {})
        assert len((await anext(changes))[0].value) == 500_000


@on_every_store
async def test_a_watch_from_before_a_compaction_fails(store, at):
    revisions = [await store.write([Put(at + "k", b"")], {}) for _ in range(10)]
    if not isinstance(store, MemoryStore):
        await store._etcd.call("kv/compaction", {"revision": revisions[-1]})
    with pytest.raises(StoreError, match="compacted"):
        await anext(store.watch(at, after=revisions[0]))


@on_every_store
async def test_keys_go_with_their_lease(store, at):
    short, long = await store.grant(1), await store.grant(600)
    await store.write([Put(at + "short", b"", short), Put(at + "long", b"", long)], {})
    await read_until(store, at + "short", wanted=lambda found: not found.entries)
    assert [await store.renew(short), await store.renew(long)] == [False, True]
    with pytest.raises(LeaseLostError):
        await store.write([Put(at + "short", b"", short)], {})
    assert list(await values(store, at)) == [at + "long"]
    await store.revoke(long)
    await store.revoke(long)
    assert await values(store, at) == {}
