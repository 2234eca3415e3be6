"""A throw-away etcd on this machine."""

import ssl
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from rendezvous.errors import ResilientError
from rendezvous.util.net import free_port


class LocalEtcd:
    def __init__(
        self,
        binary: str,
        folder: Path,
        *,
        host: str = "127.0.0.1",
        flags: Sequence[str] = (),
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`tls` is what a client needs, if `flags` turn that on."""
        self.name = folder.name
        self.endpoint = f"{host}:{free_port()}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.folder, self._tls = folder, tls
        self._url = f"{'https' if tls else 'http'}://{self.endpoint}"
        self._log = folder.with_suffix(".log")
        self._command = [
            *(binary, "--name", self.name, "--data-dir", str(folder)),
            *("--listen-client-urls", self._url, "--advertise-client-urls", self._url),
            *("--listen-peer-urls", self.peer_url, "--initial-advertise-peer-urls", self.peer_url),
            *flags,
        ]

    def start(self, cluster: Sequence["LocalEtcd"] = ()) -> None:
        peers = ",".join(f"{member.name}={member.peer_url}" for member in cluster or [self])
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._command, "--initial-cluster", peers], stdout=log, stderr=log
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
        raise ResilientError(f"etcd did not start:\n{self._log.read_text()[-2000:]}")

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
