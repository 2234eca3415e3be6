"""`resilient dashboard`: one page, its data and metrics. It never writes to the store."""

import contextlib
import ipaddress
import json
import re
import socket
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client import CONTENT_TYPE_LATEST

from elastic_agent.cli.dashboard import metrics
from elastic_agent.cli.job_flags import add_job_flags, client_for
from elastic_agent.cli.status import all_jobs
from elastic_agent.client import views
from elastic_agent.client.job_client import JobClient
from elastic_agent.client.views import Json
from rendezvous.errors import RecordError, ResilientError, UsageError
from rendezvous.util.net import join_host_port

_FILES = {  # by path: the file's name and its type
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/script.js": ("script.js", "text/javascript"),
}
_CONTENT_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'self'; style-src 'self'"
)


def configure(parser: ArgumentParser) -> None:
    add_job_flags(parser)
    parser.add_argument("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=9470, help="0 picks one (default: %(default)s)")


def run(args: Namespace) -> int:
    handler = partial(_Handler, client_for(args), args.rdzv_id)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in args.host else socket.AF_INET

    try:
        server = Server((args.host, args.port), handler)
    except (OSError, OverflowError) as error:
        where = join_host_port(args.host, args.port)
        raise UsageError(
            f"cannot listen on {where}: {error}. Give another --host or --port."
        ) from None
    with server:
        print(f"serving http://{join_host_port(args.host, server.server_port)}/", flush=True)
        server.serve_forever()
    return 0


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def __init__(self, client: JobClient, job_id: str, *args: Any) -> None:
        self._client, self._job_id = client, job_id
        super().__init__(*args)

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if self._is_rebound():
            self._send(403, "text/plain", b"Open this page as localhost, or by its address.\n")
        elif url.path in _FILES:
            name, kind = _FILES[url.path]
            body = resources.files(__package__).joinpath(name).read_bytes()
            self._send(200, f"{kind}; charset=utf-8", body)
        elif url.path == "/state":
            job_id = self._job_id or parse_qs(url.query).get("job", [""])[0]
            self._send(200, "application/json", json.dumps(self._state(job_id)).encode())
        elif url.path == "/metrics":
            self._send(200, CONTENT_TYPE_LATEST, metrics.exposition(self._everything()))
        else:
            self._send(404, "text/plain", b"There are / and /metrics.\n")

    def log_message(self, *_: object, **__: object) -> None:
        pass

    def _state(self, job_id: str) -> Json:
        try:
            if not job_id:
                return {"jobs": all_jobs(self._client)}
            status, history = self._read(job_id)
        except ResilientError as error:
            return {"error": str(error)}
        return {"status": status, "history": history}

    def _everything(self) -> list[tuple[Json, Json]] | None:
        found = []
        try:
            for job_id in self._client.jobs():
                with contextlib.suppress(RecordError):
                    found += [self._read(job_id)] if self._job_id in ("", job_id) else []
        except ResilientError:
            return None
        return found

    def _read(self, job_id: str) -> tuple[Json, Json]:
        client = self._client._of(job_id)
        view = client._call(client._view)
        return views.status(view), views.history(view, time.time())

    def _is_rebound(self) -> bool:
        """Detect DNS rebinding: a site that points its name at loopback to read this page."""
        name = re.sub(r":[0-9]*$", "", self.headers.get("Host", "localhost")).strip("[]")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            is_private = ipaddress.ip_address(self.server.socket.getsockname()[0]).is_loopback  # type: ignore[attr-defined]
            return is_private and name != "localhost"
        return False

    def _send(self, code: int, kind: str, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", _CONTENT_POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)
