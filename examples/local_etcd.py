"""Throw-away etcds for the demo, the tests and the benchmarks, which may use a fetched binary."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from elastic_agent.embedded_etcd.binary import find_etcd
from elastic_agent.selftest import local_etcd
from rendezvous.util.net import free_port

__all__ = ["FETCHED", "LocalEtcd", "etcd_cluster", "free_port"]

FETCHED = Path(__file__).resolve().parent.parent / ".tools" / "bin" / "etcd"


class LocalEtcd(local_etcd.LocalEtcd):
    def __init__(self, folder: Path, **options) -> None:
        binary = find_etcd() or shutil.which(FETCHED)
        if binary is None:
            raise RuntimeError("there is no etcd on PATH. Run `make setup` to fetch one.")
        super().__init__(binary, folder, **options)


@contextlib.contextmanager
def etcd_cluster(folder: Path, *, host: str = "127.0.0.1") -> Iterator[list[LocalEtcd]]:
    """Three members."""
    members = [LocalEtcd(folder / f"etcd{number}", host=host) for number in range(3)]
    with contextlib.ExitStack() as stack:
        for member in members:
            member.start(members)
            stack.callback(member.kill)
        for member in members:
            member.wait_until_ready()
        yield members
