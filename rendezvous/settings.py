"""torchrun's `--rdzv-endpoint`, `--rdzv-id` and `--rdzv-conf`, checked and ready for use."""

import difflib
import ipaddress
import logging
import math
import re
import secrets
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

from rendezvous.errors import UsageError
from rendezvous.keys import Keys
from rendezvous.records import Presence, Task
from rendezvous.store import CALL_TIMEOUT, Store, grpc
from rendezvous.store.etcd import EtcdStore
from rendezvous.store.gateway import Gateway
from rendezvous.store.memory import MemoryStore
from rendezvous.store.transport import Login, Transport, Wire
from rendezvous.util.net import routable_address

log = logging.getLogger(__name__)

ETCD_PORT = 2379
ETCD_BACKENDS = ("etcd", "etcd-v2", "etcd-v3")
DEFAULT_PREFIX = "/torchrun-resilient"

_SPELLINGS = {
    "ca_cert": "cacert",
    "ssl_cert": "cert",
    "ssl_cert_key": "key",
    "timeout": "join_timeout",
}
_KEYS = {
    *_SPELLINGS.values(),
    *("protocol", "etcd_prefix", "submission", "read_timeout"),
    *("user", "password_file", "transport", "is_host"),
    *("keep_alive_interval", "keep_alive_max_attempt"),
}
# Keys of torch's own backends that have nothing to act on here.
_IDLE_KEYS = {"last_call_timeout", "close_timeout", "heartbeat_timeout", "store_type"}

_ENDPOINT = re.compile(
    r"(?:(?P<scheme>https?)://)?(?:\[(?P<v6>[\w:.%-]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d+))?/?",
    re.ASCII,
)


@dataclass(frozen=True)
class Settings:
    """Which job, in which store."""

    job_id: str
    endpoints: tuple[tuple[str, int], ...] = ()  # none: the store is in memory
    tls_files: Mapping[str, str] | None = None  # None: no TLS
    login: Login | None = None
    uses_grpc: bool = False
    is_child: bool = False  # an agent runs this etcd
    prefix: str = DEFAULT_PREFIX
    submission: str | None = None
    connect_timeout: float = 30.0
    join_timeout: float | None = None
    node_lost: float | None = None

    @property
    def keys(self) -> Keys:
        return Keys(self.prefix, self.job_id)

    def open_store(self, call_timeout: float = CALL_TIMEOUT) -> Store:
        if not self.endpoints:
            return MemoryStore(leases_expire=False)
        return EtcdStore(self.open_transport(call_timeout))

    def open_transport(self, call_timeout: float = CALL_TIMEOUT) -> Transport:
        wires: list[Wire]
        if self.uses_grpc:
            wires = [grpc.Grpc(host, port, self.tls_files) for host, port in self.endpoints]
        else:
            tls = None if self.tls_files is None else _tls_context(self.tls_files)
            wires = [Gateway(host, port, tls) for host, port in self.endpoints]
        return Transport(wires, self.login, call_timeout)


@dataclass(frozen=True)
class JoinRequest:
    """What an agent asks of the rendezvous."""

    settings: Settings
    size: int
    node: str
    address: str | None = None  # found out, if not given
    asks_for: int | None = None  # a seat
    store_port: int = 0  # for a job of one node; 0 picks a new one for each round
    handle: str = ""
    hosts_etcd: bool = False  # it runs the etcd child, unless another agent here does

    def presence(self, task: Task) -> Presence:
        """Introduce a new agent."""
        endpoints = self.settings.endpoints
        return Presence(
            agent=secrets.token_hex(6),
            node=self.node,
            address=self.address or (routable_address(endpoints) if endpoints else "localhost"),
            handle=self.handle,
            task=task,
            asks_for=self.asks_for,
        )


def fixed_size(least: int, most: int) -> int:
    if least != most:
        raise UsageError(
            f"--nnodes {least}:{most} is a range, and the gang's size is fixed. Pass --nnodes "
            f"{least}, or any one size, and start more agents than that to have spares."
        )
    if least < 1:
        raise UsageError(f"--nnodes is {least}. Give a number of at least 1.")
    return least


def etcd_settings(
    endpoint: str,
    job_id: str | None,
    conf: Mapping[str, object],
    environ: Mapping[str, str],
    *,
    submission: str | None = None,
    fallback_id: str | None = None,
) -> Settings:
    """Return the settings of a job in etcd. A job with no id is named after its submission."""
    options = _options(conf)
    submission = options.get("submission") or submission or _slurm_submission(environ)
    if job_id in ("", "none", None):  # "none" is torchrun's default
        job_id = submission or fallback_id
    if not job_id:
        raise UsageError(
            "this job has no id, so it could merge with another job in the same etcd. "
            "Pass --rdzv-id NAME, with the same name on every node."
        )
    parsed = [parse_endpoint(part.strip()) for part in (endpoint.strip() or "localhost").split(",")]
    schemes = {scheme for scheme, _ in parsed if scheme}
    node_lost = None
    if options.keys() & {"keep_alive_interval", "keep_alive_max_attempt"}:
        interval = _number(options, "keep_alive_interval") or 5
        node_lost = interval * (_number(options, "keep_alive_max_attempt") or 3)
    return Settings(
        job_id=name_text("--rdzv-id", job_id),
        endpoints=tuple(address for _, address in parsed),
        tls_files=_tls_files(options, schemes),
        login=_login(options),
        uses_grpc=_uses_grpc(options),
        prefix=name_text("etcd_prefix", options.get("etcd_prefix", DEFAULT_PREFIX)),
        submission=submission and name_text("the submission", submission),
        connect_timeout=_number(options, "read_timeout") or Settings.connect_timeout,
        join_timeout=_number(options, "join_timeout"),
        node_lost=node_lost,
    )


def node_name(given: str | None, environ: Mapping[str, str]) -> str:
    found = given or environ.get("NODE_NAME") or environ.get("SLURMD_NODENAME")
    return name_text("the node name", found or socket.gethostname())


def name_text(what: str, name: str) -> str:
    """Return `name` in a form that can be stored, whatever bytes the command line had in it."""
    if len(name) > 255:
        raise UsageError(f"{what} has {len(name)} characters. Use one of at most 255.")
    return name.encode(errors="backslashreplace").decode()


def parse_conf(text: str) -> dict[str, str]:
    conf = {}
    for pair in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, pair.partition("="))
        if not key or not value:
            raise UsageError(f"--rdzv-conf: {key!r} has no value. Write key=value,key=value.")
        conf[key] = value
    return conf


def _options(conf: Mapping[str, object]) -> dict[str, str]:
    options = {_SPELLINGS[key]: str(value) for key, value in conf.items() if key in _SPELLINGS}
    options |= {key: str(value) for key, value in conf.items() if key not in _SPELLINGS}
    if "password" in options:
        raise UsageError(
            "--rdzv-conf: a password there would be in every process list, and in the workers' "
            "environment. Put it in a file, and give password_file=FILE."
        )
    for key in sorted(options.keys() - _KEYS - _IDLE_KEYS):
        close = difflib.get_close_matches(key, _KEYS, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        log.warning("--rdzv-conf: the key %r is unknown, and is ignored.%s", key, hint)
    return options


def _number(options: Mapping[str, str], key: str) -> float | None:
    if key not in options:
        return None
    try:
        number = float(options[key])
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"--rdzv-conf: {key} is {options[key]!r}. Give a number above 0.")
    return number


def _slurm_submission(environ: Mapping[str, str]) -> str | None:
    if not (job := environ.get("SLURM_JOB_ID")):
        return None
    step, restarts = environ.get("SLURM_STEP_ID", "batch"), environ.get("SLURM_RESTART_COUNT", "0")
    return f"slurm-{job}.{step}.{restarts}"


def parse_endpoint(text: str, default_port: int = ETCD_PORT) -> tuple[str | None, tuple[str, int]]:
    """Return the scheme, if there is one, and the host and port."""
    match = _ENDPOINT.fullmatch(text)
    if match and 0 < (port := int(match["port"] or default_port)) < 65536:
        return match["scheme"], (match["v6"] or match["host"], port)
    try:
        return None, (str(ipaddress.IPv6Address(text)), default_port)
    except ValueError:
        raise UsageError(
            f"--rdzv-endpoint: {text!r} is not an address. Write HOST:PORT or [IPV6]:PORT, "
            "with commas between the members of a cluster."
        ) from None


def _login(options: Mapping[str, str]) -> Login | None:
    path = options.get("password_file")
    if path is None:
        if "user" in options:
            raise UsageError("--rdzv-conf has a user but no password. Add password_file=FILE.")
        return None
    try:
        with open(path, encoding="utf-8-sig") as file:
            password = file.read(4096).rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", "it is not UTF-8 text")
        raise UsageError(f"--rdzv-conf: cannot read password_file={path}: {why}.") from None
    if not password:
        raise UsageError(f"--rdzv-conf: password_file={path} is empty. Put the password in it.")
    return Login(options.get("user", "root"), password)


def _uses_grpc(options: Mapping[str, str]) -> bool:
    name = options.get("transport", "gateway").lower()
    if name not in ("gateway", "grpc"):
        raise UsageError(f"--rdzv-conf: transport is {name!r}. Write gateway or grpc.")
    if name == "grpc":
        grpc.load()
    return name == "grpc"


def _tls_files(options: Mapping[str, str], schemes: set[str]) -> dict[str, str] | None:
    files = {key: options[key] for key in ("cacert", "cert", "key") if key in options}
    protocols = schemes | ({options["protocol"].lower()} if "protocol" in options else set())
    if len(protocols) > 1 or not protocols <= {"http", "https"}:
        raise UsageError(
            f"etcd's protocol is given as {' and '.join(sorted(protocols))}. "
            "Use either http or https, in --rdzv-conf protocol= and in every endpoint."
        )
    if protocols == {"http"} or not (protocols or files):
        return None
    if "key" in files and "cert" not in files:
        raise UsageError("--rdzv-conf has a key but no certificate. Add cert=FILE.")
    _tls_context(files)
    return files


def _tls_context(files: Mapping[str, str]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=files.get("cacert"))
        if "cert" in files:
            context.load_cert_chain(files["cert"], files.get("key"), password="")
    except OSError as error:
        named = ", ".join(f"{key}={path}" for key, path in files.items())
        raise UsageError(
            f"--rdzv-conf: cannot load {named}: {error.strerror or error}. "
            "Give readable PEM files, and a key without a passphrase."
        ) from None
    return context
