"""The text of torchrun's rendezvous flags, parsed into typed values.

Every function here raises `UsageError`, with the flag's name and the fix, for text that is wrong.
"""

import difflib
import ipaddress
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rendezvous.core.timing import LEAST_NODE_LOST
from rendezvous.errors import UsageError
from rendezvous.store import grpc
from rendezvous.store.transport import ETCD_PORT, Login

log = logging.getLogger(__name__)

DEFAULT_PREFIX = "/torchrun-resilient"

# The names that torch's own backends have for our keys.
_SPELLINGS = {
    "ca_cert": "cacert",
    "ssl_cert": "cert",
    "ssl_cert_key": "key",
    "timeout": "join_timeout",
}
_KEYS = {
    *_SPELLINGS.values(),
    *("protocol", "etcd_prefix", "submission", "read_timeout"),
    *("user", "password_file", "transport", "is_host", "ports"),
    *("keep_alive_interval", "keep_alive_max_attempt"),
}
# Keys of torch's own backends that mean nothing here, and are ignored without a warning.
_IGNORED_KEYS = {"last_call_timeout", "close_timeout", "heartbeat_timeout", "store_type"}
# If one of these is misspelt and ignored, the job is less protected than its user believes.
_PROTECTING_KEYS = {"password_file", "user", "protocol", "cacert", "cert", "key", "ports"}
# The agent's port, its snapshot server, two rounds' TCPStores, and an etcd that it takes over.
PORTS_PER_AGENT = 5

_ENDPOINT = re.compile(
    r"(?:(?P<scheme>https?)://)?(?:\[(?P<v6>[\w:.%-]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d+))?/?",
    re.ASCII,
)


@dataclass(frozen=True)
class Conf:
    """`--rdzv-conf`. A field is None if its key was not given."""

    protocol: str | None = None
    tls_files: Mapping[str, str] = field(default_factory=dict)  # by key: cacert, cert and key
    login: Login | None = None
    uses_grpc: bool = False
    prefix: str = DEFAULT_PREFIX
    submission: str | None = None
    read_timeout: float | None = None
    join_timeout: float | None = None
    node_lost: float | None = None
    is_host: bool | None = None
    ports: range | None = None


def parse_conf(given: str | Mapping[str, object]) -> Conf:
    """Parse `key=value,key=value`, or the mapping that torch has already made of that."""
    options = _known_spellings(_pairs(given) if isinstance(given, str) else given)
    is_host = options.get("is_host")
    return Conf(
        protocol=options["protocol"].lower() if "protocol" in options else None,
        tls_files={key: options[key] for key in ("cacert", "cert", "key") if key in options},
        login=_login(options),
        uses_grpc=_uses_grpc(options),
        prefix=parse_name("etcd_prefix", options.get("etcd_prefix", DEFAULT_PREFIX)),
        submission=options.get("submission"),
        read_timeout=_number(options, "read_timeout"),
        join_timeout=_number(options, "join_timeout"),
        node_lost=_node_lost(options),
        is_host=None if is_host is None else is_host.lower() in ("1", "true", "t", "yes", "y"),
        ports=_port_range(options["ports"]) if "ports" in options else None,
    )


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


def parse_job_id(text: str | None) -> str | None:
    """Return None if no id was given. torchrun's default for `--rdzv-id` is the word "none"."""
    return None if text in ("", "none") else text


def parse_name(what: str, name: str) -> str:
    """Return `name` in a form that can be stored, whatever bytes the command line had in it."""
    if len(name) > 255:
        raise UsageError(f"{what} has {len(name)} characters. Use one of at most 255.")
    return name.encode(errors="backslashreplace").decode()


def parse_nnodes(text: str) -> int:
    bounds = text.split(":")
    try:
        least, most = map(int, bounds * 2 if len(bounds) == 1 else bounds)
    except ValueError:
        raise UsageError(f"--nnodes is {text!r}. Give the gang's size, as N or N:N.") from None
    return fixed_size(least, most)


def fixed_size(least: int, most: int) -> int:
    if least != most:
        raise UsageError(
            f"--nnodes {least}:{most} is a range, and the gang's size is fixed. Pass --nnodes "
            f"{least}, or any one size, and start more agents than that to have spares."
        )
    if least < 1:
        raise UsageError(f"--nnodes is {least}. Give a number of at least 1.")
    return least


def read_secret(path: str, name: str) -> str:
    """Return the password or key in a file. Messages call the file `name`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            secret = file.read(4096).rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", "it is not UTF-8 text")
        raise UsageError(f"cannot read {name}: {why}.") from None
    if not secret.strip():
        raise UsageError(f"{name} is empty. Put the password or key in it.")
    return secret


def _pairs(text: str) -> dict[str, str]:
    conf = {}
    for pair in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, pair.partition("="))
        if not key or not value:
            raise UsageError(f"--rdzv-conf: {key!r} has no value. Write key=value,key=value.")
        conf[key] = value
    return conf


def _known_spellings(conf: Mapping[str, object]) -> dict[str, str]:
    options = {_SPELLINGS[key]: str(value) for key, value in conf.items() if key in _SPELLINGS}
    options |= {key: str(value) for key, value in conf.items() if key not in _SPELLINGS}
    if "password" in options:
        raise UsageError(
            "--rdzv-conf: a password there would be in every process list, and in the workers' "
            "environment. Put it in a file, and give password_file=FILE."
        )
    for key in sorted(options.keys() - _KEYS - _IGNORED_KEYS):
        close = difflib.get_close_matches(key.lower(), _KEYS, n=1)
        if re.search("pass|pw|secret|key.?file", key, re.IGNORECASE):
            close = ["password_file"]
        hint = f" Did you mean {close[0]!r}?" if close else ""
        if _PROTECTING_KEYS.intersection(close):
            raise UsageError(f"--rdzv-conf: the key {key!r} is unknown.{hint}")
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


def _port_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5}) *[-:] *([0-9]{1,5})", text)
    ports = range(int(match[1]), int(match[2]) + 1) if match else range(0)
    if len(ports) < PORTS_PER_AGENT or ports[0] < 1 or ports[-1] > 65535:
        raise UsageError(
            f"--rdzv-conf: ports is {text!r}. Write FIRST-LAST, as in 30000-30019, with at least "
            f"{PORTS_PER_AGENT} ports for each agent on a node."
        )
    return ports


def _node_lost(options: Mapping[str, str]) -> float | None:
    """Convert torch's heartbeat interval and count, with torch's defaults, to `node_lost`."""
    if not options.keys() & {"keep_alive_interval", "keep_alive_max_attempt"}:
        return None
    interval = _number(options, "keep_alive_interval") or 5
    seconds = interval * (_number(options, "keep_alive_max_attempt") or 3)
    return workable_node_lost(seconds, "--rdzv-conf: keep_alive_interval times its attempts")


def workable_node_lost(seconds: float, source: str) -> float:
    """Return `seconds`, or with a warning `LEAST_NODE_LOST` if `seconds` is less."""
    if seconds < LEAST_NODE_LOST:
        log.warning(
            "%s is %g s, in which a healthy node would count as lost. Using %g s, the least that "
            "can work.",
            source,
            seconds,
            LEAST_NODE_LOST,
        )
    return max(seconds, LEAST_NODE_LOST)


def _login(options: Mapping[str, str]) -> Login | None:
    path = options.get("password_file")
    if path is None:
        if "user" in options:
            raise UsageError("--rdzv-conf has a user but no password. Add password_file=FILE.")
        return None
    password = read_secret(path, f"--rdzv-conf password_file={path}")
    return Login(options.get("user", "root"), password)


def _uses_grpc(options: Mapping[str, str]) -> bool:
    name = options.get("transport", "gateway").lower()
    if name not in ("gateway", "grpc"):
        raise UsageError(f"--rdzv-conf: transport is {name!r}. Write gateway or grpc.")
    if name == "grpc":
        grpc.load()
    return name == "grpc"
