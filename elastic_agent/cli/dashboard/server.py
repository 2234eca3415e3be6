"""`resilient dashboard`: one page, its data and metrics. It never writes to the store.

The token that guards job data is never put in a cookie. Browsers send a host's cookies to all of
its ports, so any other user's server on the same login node would receive the cookie.
"""

import asyncio
import contextlib
import hmac
import html
import ipaddress
import json
import re
import secrets
import socket
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Coroutine
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import CONTENT_TYPE_LATEST

from elastic_agent.cli.dashboard import metrics
from elastic_agent.cli.dashboard.jobs import Jobs
from elastic_agent.cli.dashboard.nodes import nodes_json
from elastic_agent.cli.job_flags import add_job_flags, settings_for
from elastic_agent.client import ranks, reading, views
from elastic_agent.client.history import history, summary_json
from elastic_agent.client.views import Json, View
from elastic_agent.reporting.report import LABELS
from rendezvous.errors import ResilientError, UsageError
from rendezvous.util.aio import LoopThread
from rendezvous.util.net import join_host_port

T = TypeVar("T")

_SCRIPTS = ("script.js", "dom.js", "pages.js", "parts.js", "ranks.js")
# These files need no token: they hold no job data, and a browser asks for them without one.
_STATIC_TYPES = {"style.css": "text/css"} | dict.fromkeys(_SCRIPTS, "text/javascript")
_LINES_SHOWN = 100  # of a rank's stdout, and of its stderr
_REFUSAL = (
    b"This dashboard needs a token. Open the URL with ?token=... that `resilient dashboard` "
    b"printed when it started.\n"
)
_CONTENT_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'self'; style-src 'self'"
)


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "Serve a read-only web page with the live status and history of the jobs in etcd, until "
        "Ctrl-C. Open the URL that the command prints, which contains an access token. Prometheus "
        "metrics are at `/metrics`, and need no token. With a job id, the page opens on that job, "
        "and the metrics cover only that job."
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="The address to listen on. Default: `%(default)s`, which serves only this machine.",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=9470,
        help="The port to listen on, or 0 for any free port. Default: %(default)s.",
    )
    add_job_flags(parser)


def run(args: Namespace) -> int:
    token = secrets.token_hex(24)
    handler = partial(_Handler, _Answers(args), token)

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
        where = join_host_port(args.host, server.server_port)
        print(f"serving http://{where}/?token={token}", flush=True)
        server.serve_forever()
    return 0


class _Answers:
    """Reads the store for the server's threads, on one shared event loop."""

    def __init__(self, args: Namespace) -> None:
        self.default_job, self._settings = str(args.rdzv_id), settings_for(args)
        self._jobs, self._thread = Jobs(self._settings), LoopThread()
        if not self.default_job:  # Reading all jobs may take longer than a first scrape would wait.
            asyncio.run_coroutine_threadsafe(self._jobs.summaries(), self._thread.loop)

    def jobs(self) -> Json:
        rows = reading.problems_first(self._call(self._jobs.summaries()).values())
        return {"jobs": [{k: row[k] for k in row.keys() - {"metrics", "expires"}} for row in rows]}

    def state(self, job_id: str) -> Json:
        view, store = self._view(job_id), self._jobs.store
        keys = reading.keys_of(self._settings, view.job_id)
        now, runs = time.time(), self._call(reading.read_run_summaries(store, keys))
        earlier = [summary_json(run) | {"number": n} for n, run in reversed(runs.items()) if run]
        current = {"status": views.status(view), "history": history(view, now)}
        return current | nodes_json(view, now) | {"earlier_runs": earlier, "labels": LABELS}

    def earlier_run(self, job_id: str, number: str) -> Json:
        store, keys = self._jobs.store, reading.keys_of(self._settings, job_id)
        is_number = re.fullmatch(r"[0-9]{1,10}", number)
        if not (
            past := is_number and self._call(reading.read_earlier_run(store, keys, int(number)))
        ):
            raise ResilientError(f"job {job_id!r} has no earlier run {number!r}.")
        return {"history": past, "labels": LABELS}

    def stacks(self, job_id: str, node: str) -> Json:
        view = self._view(job_id)
        return self._call(ranks.stacks(view, self._settings, ranks.ranks_on(view, node)))

    def logs(self, job_id: str, rank: str) -> Json:
        if not re.fullmatch(r"[0-9]{1,10}", rank):
            raise UsageError(f"{rank!r} is not a rank.")
        return self._call(ranks.logs(self._view(job_id), self._settings, int(rank), _LINES_SHOWN))

    def metrics(self) -> bytes:
        jobs, only = self._jobs, self.default_job
        try:
            found = self._call(jobs.read([only]) if only else jobs.summaries())
        except ResilientError:
            return metrics.exposition(None)
        return metrics.exposition([job.get("metrics", {}) for job in found.values()])

    def _view(self, job_id: str) -> View:
        job_id = job_id or self.default_job
        keys = reading.keys_of(self._settings, job_id)
        if (view := self._call(reading.read_view(self._jobs.store, keys))) is None:
            raise ResilientError(f"there is no job {job_id!r}.")
        return view

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        with reading.explaining_store_errors():
            return self._thread.call(work)


def _page_file(name: str) -> str:
    return resources.files(__package__).joinpath(f"page/{name}").read_text("utf-8")


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def __init__(self, answers: _Answers, token: str, *args: Any) -> None:
        self._answers, self._token = answers, token
        super().__init__(*args)

    def do_GET(self) -> None:
        url, answers = urlsplit(self.path), self._answers
        name = url.path.removeprefix("/") or "index.html"
        query = dict(parse_qsl(url.query))
        if self._is_rebound():
            self._send(403, "text/plain", b"Open this page as localhost, or by its address.\n")
        elif name in _STATIC_TYPES:
            self._send(200, f"{_STATIC_TYPES[name]}; charset=utf-8", _page_file(name).encode())
        elif name == "metrics":
            self._send(200, CONTENT_TYPE_LATEST, answers.metrics())
        elif not self._has_token(query):  # Every route below this line needs the token.
            self._send(401, "text/plain", _REFUSAL)
        elif name == "index.html":
            text = _page_file(name).replace("$DEFAULT_JOB", html.escape(answers.default_job))
            self._send(200, "text/html; charset=utf-8", text.encode())
        elif name == "jobs":
            self._send_json(answers.jobs)
        elif name == "state":
            self._send_json(answers.state, query.get("job", ""))
        elif name == "run":
            self._send_json(answers.earlier_run, query.get("job", ""), query.get("run", ""))
        elif name == "stacks":
            self._send_json(answers.stacks, query.get("job", ""), query.get("node", ""))
        elif name == "logs":
            self._send_json(answers.logs, query.get("job", ""), query.get("rank", ""))
        else:
            self._send(404, "text/plain", b"There are / and /metrics.\n")

    def log_message(self, *_: object, **__: object) -> None:
        """Log nothing: a request line may contain the token."""

    def _has_token(self, query: dict[str, str]) -> bool:
        scheme, _, credentials = self.headers.get("Authorization", "").partition(" ")
        given = query.get("token", ""), credentials.strip() if scheme.lower() == "bearer" else ""
        # Compare bytes, because `compare_digest` raises on a string that is not ASCII.
        return any(hmac.compare_digest(one.encode(), self._token.encode()) for one in given)

    def _send_json(self, answer: Callable[..., Json], *args: str) -> None:
        try:
            data = answer(*args)
        except ResilientError as error:
            data = {"error": str(error)}
        self._send(200, "application/json", json.dumps(data).encode())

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
        self.send_header("Referrer-Policy", "no-referrer")  # The page's URL contains the token.
        if code == 401:
            self.send_header("WWW-Authenticate", "Bearer")
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)
