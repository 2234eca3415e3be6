"""What etcd's members say, or fail to say, that is no answer to the request."""

import asyncio
import contextlib

import pytest

from rendezvous.store import Put, RefusedError, StoreError
from rendezvous.store.etcd import EtcdStore
from rendezvous.store.gateway import Gateway
from rendezvous.store.transport import Transport, failure


def gateway_to(etcd, kind=Gateway):
    host, port = etcd.endpoint.split(":")
    return kind(host, int(port), None)


def read_through(*wires):
    async def main():
        with contextlib.closing(EtcdStore(Transport(wires, None, 3))) as store:
            return await store.read("/quirks")

    return asyncio.run(main())


def saying(text, code):
    class Member(Gateway):
        async def call(self, path, request, token):
            raise failure(f"etcdserver: {text}", code)

    return Member


@pytest.mark.parametrize(
    ("text", "code"), [("rpc not supported for learner", 9), ("too many requests", 8)]
)
def test_a_call_moves_on_from_a_member_that_cannot_serve_it(etcd, text, code):
    assert read_through(gateway_to(etcd, saying(text, code)), gateway_to(etcd)).revision
    with pytest.raises(StoreError, match=text) as raised:
        read_through(gateway_to(etcd, saying(text, code)))
    assert not isinstance(raised.value, RefusedError)


def test_a_full_etcd_is_still_final(etcd):
    full = saying("mvcc: database space exceeded", 8)
    with pytest.raises(RefusedError):
        read_through(gateway_to(etcd, full), gateway_to(etcd))


def test_a_watch_that_is_dropped_without_a_word_fails(etcd):
    class Dropping(Gateway):
        def stream(self, path, requests, token):
            return super().stream(path, requests[:-1], token)

    async def main():
        with contextlib.closing(
            EtcdStore(Transport([gateway_to(etcd, Dropping)], None, 1))
        ) as store:
            revision = await store.write([Put("/quirks/b", b"")], {})
            await anext(store.watch("/quirks/a", "/quirks/b", after=revision - 1))

    with pytest.raises(StoreError, match="has not confirmed a watch"):
        asyncio.run(main())
