"""Throw-away etcds for the demo, the tests and the benchmarks, which may use a fetched binary.

The agent's launcher, `supervisor.running_etcd`, runs one member under an event loop. Tests instead
need a plain process that they can freeze, kill, start again and join to a cluster.
"""

import contextlib
import shutil
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

from elastic_agent.embedded_etcd.binary import etcd_command, etcd_environment, find_etcd
from rendezvous.util.net import free_port

__all__ = ["FETCHED", "LocalEtcd", "etcd_cluster", "free_port"]

FETCHED = Path(__file__).resolve().parent.parent / ".tools" / "bin" / "etcd"


class LocalEtcd:
    def __init__(
        self,
        folder: Path,
        *,
        host: str = "127.0.0.1",
        flags: Sequence[str] = (),
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`tls` is the client's context, if `flags` turn TLS on."""
        binary = find_etcd() or shutil.which(FETCHED)
        if binary is None:
            raise RuntimeError("there is no etcd on PATH. Run `make setup` to fetch one.")
        self.name = folder.name
        self.endpoint = f"{host}:{free_port()}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.folder, self._tls = folder, tls
        self._url = f"{'https' if tls else 'http'}://{self.endpoint}"
        self._log = folder.with_suffix(".log")
        self._command = [
            *etcd_command(binary, str(folder), self._url, self.peer_url),
            *("--name", self.name, "--initial-advertise-peer-urls", self.peer_url),
            *flags,
        ]

    def start(self, cluster: Sequence["LocalEtcd"] = ()) -> None:
        peers = ",".join(f"{member.name}={member.peer_url}" for member in cluster or [self])
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._command, "--initial-cluster", peers],
                env=etcd_environment(),
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self) -> None:
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                direct.open(f"{self._url}/health", timeout=5).close()
                return
            except OSError:
                time.sleep(0.05)
        raise RuntimeError(f"etcd did not start:\n{self._log.read_text()[-2000:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "LocalEtcd":
        self.start()
        try:
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


@contextlib.contextmanager
def etcd_cluster(folder: Path, *, host: str = "127.0.0.1") -> Iterator[list[LocalEtcd]]:
    """Run a cluster of three members."""
    members = [LocalEtcd(folder / f"etcd{number}", host=host) for number in range(3)]
    with contextlib.ExitStack() as stack:
        for member in members:
            member.start(members)
            stack.callback(member.kill)
        for member in members:
            member.wait_until_ready()
        yield members
