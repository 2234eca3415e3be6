"""Wires to an embedded etcd, which speaks only TLS, and only to clients that have the job key."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

from rendezvous.job_key import KEY_FILE_VARIABLE, JobKey
from rendezvous.store import ForeignServerError, OtherKeyError
from rendezvous.store.gateway import Gateway
from rendezvous.store.transport import ETCD_PORT, LOG_IN, Json, Wire
from rendezvous.util.aio import timeout
from rendezvous.util.net import join_host_port

FindKeys = Callable[[], Iterable[JobKey]]

# An agent that has another key than the etcd tells the etcd's host so, with this TLS server name.
OTHER_KEY_NOTICE = "other-key.torchrun-resilient.invalid"
_HOSTNAME_MISMATCH = 62  # OpenSSL's code
# A TLS server that gets plain HTTP hangs up, or first sends a TLS alert or Go's error page.
_TLS_REFUSALS = (b"\x15", b"HTTP/1.0 400")


class EmbeddedWire(Gateway):
    """An agent gives a `job_id`, and accepts only that job's etcd. A command gives None."""

    def __init__(self, host: str, port: int, key: JobKey, job_id: str | None) -> None:
        # Imported late: this would double the run time of a command that has an external etcd.
        from rendezvous.store import certificates

        super().__init__(host, port, certificates.client_context(key, job_id))
        self._key = key
        self._server_name = None if job_id is None else certificates.server_name(job_id)

    async def open_connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            return await asyncio.open_connection(
                self._host, self._port, ssl=self._tls, server_hostname=self._server_name
            )
        except ssl.SSLCertVerificationError as error:
            if error.verify_code == _HOSTNAME_MISMATCH or self._key.is_from_scheduler:
                raise ForeignServerError(
                    f"the etcd at {self.where} is another job's. Give each job its own port, and "
                    "all agents of one job the same --rdzv-id",
                    may_pass=True,
                ) from None
            if self._server_name:  # The notice may stop the host, so commands leave none.
                await self._leave_notice()
            raise OtherKeyError(
                f"the etcd at {self.where} has another key than this agent. If it is another "
                f"user's, choose another port. {self._key.how_to_share(self._host)}"
            ) from None
        except (ssl.SSLError, ConnectionResetError):
            if not await _answers_without_tls(self._host, self._port):
                raise
            raise ForeignServerError(
                f"the server at {self.where} has no TLS, so no agent of this job and version has "
                "started it. Choose another port, or pass --rdzv-backend etcd if it is your etcd"
            ) from None

    async def _leave_notice(self) -> None:
        """Get `OTHER_KEY_NOTICE` into etcd's log, as the server name of a rejected client."""
        anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE  # No data is sent.
        with contextlib.suppress(OSError):
            _, writer = await asyncio.open_connection(
                self._host, self._port, ssl=anonymous, server_hostname=OTHER_KEY_NOTICE
            )
            writer.close()


class CommandWire:
    """The wire of a command, which has to find out whether an etcd is embedded or external.

    A server without TLS may also be a stranger on an embedded etcd's port. So it is sent the
    password, which may be the job key, only on etcd's standard port or if the user asks for HTTP.
    """

    def __init__(
        self,
        host: str,
        port: int,
        external: Wire,
        find_keys: FindKeys,
        asks_for_http: bool,
        call_timeout: float,
    ) -> None:
        self._host, self._port, self._external, self._find_keys = host, port, external, find_keys
        self._may_send_password = asks_for_http or port == ETCD_PORT
        self._call_timeout = call_timeout
        self.where = join_host_port(host, port)
        self._wire: Wire | None = None

    async def prepare(self) -> None:
        await self._chosen()

    async def call(self, path: str, request: Json, token: str) -> Json:
        wire = await self._chosen()
        if path == LOG_IN and wire is not self._external:
            return {"token": ""}  # The password has already served, as the job key.
        if path == LOG_IN and not self._may_send_password:
            raise ForeignServerError(
                f"the server at {self.where} has no TLS, so it is no embedded etcd, and was not "
                "sent the password. If it is your own etcd, add protocol=http to --rdzv-conf"
            )
        return await wire.call(path, request, token)

    async def stream(
        self, path: str, requests: Sequence[Json], token: str
    ) -> AsyncGenerator[Json, None]:
        wire = await self._chosen()
        async with contextlib.aclosing(wire.stream(path, requests, token)) as messages:
            async for message in messages:
                yield message

    def close(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire = None

    async def _chosen(self) -> Wire:
        if self._wire is None:
            async with timeout(self._call_timeout):
                is_external = await _answers_without_tls(self._host, self._port)
            wire = self._external if is_external else await self._with_key()
            self._wire = self._wire or wire  # A concurrent call may have chosen meanwhile.
        return self._wire

    async def _with_key(self) -> Wire:
        tried, keys = [], iter(self._find_keys())
        # Looking for a key may read a network file system or ask the scheduler. That can take
        # seconds, which must not count as silence from etcd.
        while key := await asyncio.to_thread(next, keys, None):
            wire = EmbeddedWire(self._host, self._port, key, None)
            with contextlib.suppress(ForeignServerError):
                async with timeout(self._call_timeout):
                    _, writer = await wire.open_connection()
                writer.transport.abort()
                return wire
            tried.append(key.origin)
        found = f"The keys from {', '.join(tried)} do not fit" if tried else "No key was found"
        raise ForeignServerError(
            f"the etcd at {self.where} admits only whoever has its job's key. {found}. Run this "
            f"as the job's user on one of its nodes, or set {KEY_FILE_VARIABLE}. If it is an "
            "external etcd server with TLS, check that --rdzv-conf protocol= matches it"
        )


async def _answers_without_tls(host: str, port: int) -> bool:
    """Whether the server answers plain text. A gRPC-only server does, though not in HTTP/1."""
    reader, writer = await asyncio.open_connection(host, port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(b"GET /version HTTP/1.0\r\n\r\n")
        answer = await reader.read(64)
        return bool(answer) and not answer.startswith(_TLS_REFUSALS)
    return False
