"""The settings with which an agent or a command reaches a job's store, and an agent joins."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

from rendezvous.errors import UsageError
from rendezvous.job_key import JobKey
from rendezvous.keys import Keys
from rendezvous.options import DEFAULT_PREFIX, Conf, parse_endpoint, parse_job_id, parse_name
from rendezvous.store import CALL_TIMEOUT, Store, grpc
from rendezvous.store.embedded_wires import CommandWire, EmbeddedWire, FindKeys
from rendezvous.store.etcd import EtcdStore
from rendezvous.store.gateway import Gateway
from rendezvous.store.memory import MemoryStore
from rendezvous.store.transport import Login, Transport, Wire
from rendezvous.util.net import Ports, routable_address


@dataclass(frozen=True)
class Settings:
    """A job's id, and how to reach its store."""

    job_id: str
    endpoints: tuple[tuple[str, int], ...] = ()  # if there are none, the store is in memory
    tls_files: Mapping[str, str] | None = None  # None if TLS is not used
    login: Login | None = None
    asks_for_http: bool = False  # the user has written protocol=http or http://
    uses_grpc: bool = False
    is_embedded: bool = False  # one of the job's agents runs this etcd
    prefix: str = DEFAULT_PREFIX
    submission: str | None = None
    connect_timeout: float = 30.0
    join_timeout: float | None = None
    node_lost: float | None = None
    # Other agents' addresses, which lead to an embedded etcd once it has been taken over.
    peer_endpoints: tuple[tuple[str, int], ...] = ()
    key: JobKey = field(default_factory=JobKey, compare=False)  # used by agents only
    # Set only for a command, which tries each of these keys if the etcd turns out to be embedded.
    find_keys: FindKeys | None = field(default=None, compare=False)
    ports: Ports = field(default_factory=Ports)  # where an agent may listen

    @property
    def keys(self) -> Keys:
        return Keys(self.prefix, self.job_id)

    @property
    def all_endpoints(self) -> tuple[tuple[str, int], ...]:
        return *self.endpoints, *self.peer_endpoints

    def open_store(self, call_timeout: float = CALL_TIMEOUT) -> Store:
        if not self.endpoints:
            return MemoryStore(leases_expire=False)
        return EtcdStore(self.open_transport(call_timeout))

    def open_transport(self, call_timeout: float = CALL_TIMEOUT) -> Transport:
        wires: list[Wire]
        if self.is_embedded:
            wires = [EmbeddedWire(*address, self.key, self.job_id) for address in self.endpoints]
            return Transport(wires, None, call_timeout)
        if self.uses_grpc:
            wires = [grpc.Grpc(host, port, self.tls_files) for host, port in self.endpoints]
        else:
            tls = None if self.tls_files is None else _tls_context(self.tls_files)
            wires = [Gateway(host, port, tls) for host, port in self.endpoints]
        if self.find_keys and self.tls_files is None:
            wires = [
                CommandWire(*address, wire, self.find_keys, self.asks_for_http, call_timeout)
                for address, wire in zip(self.endpoints, wires, strict=True)
            ]
        return Transport(wires, self.login, call_timeout)


@dataclass(frozen=True)
class JoinRequest:
    """What an agent asks of the rendezvous."""

    settings: Settings
    size: int
    node: str
    address: str | None = None  # where the peers reach this agent; None to detect it
    failure_domain: str = ""  # as in `AgentRecord`
    snapshot_address: str = ""  # as in `AgentRecord`
    asks_for: int | None = None  # a seat, from --node-rank
    store_port: int = 0  # of the TCPStore in a job of one node; 0 picks a new one for each round
    stock_store: tuple[str, int] | None = None  # where stock torchrun would have its TCPStore
    handle: str = ""  # what a provider knows this agent by, such as its pod
    # The scheduler's task or container that started this agent, or None without a scheduler. A
    # second agent from the same starter means that a script is launching the job again.
    starter: str | None = ""
    hosts_etcd: bool = False  # run the embedded etcd, unless another agent on this node does

    def own_address(self) -> str:
        """Return the address at which the peers reach this agent. May block on DNS."""
        endpoints = self.settings.all_endpoints
        return self.address or (routable_address(endpoints) if endpoints else "localhost")


def etcd_settings(
    endpoint: str,
    job_id: str | None,
    conf: Conf,
    *,
    submission: str | None = None,
    fallback_id: str | None = None,
) -> Settings:
    """Return the settings of a job in etcd.

    `submission` comes from the scheduler, and `conf` can override it. A job with no id is named
    after its submission, or else gets `fallback_id`.
    """
    submission = conf.submission or submission
    job_id = parse_job_id(job_id) or submission or fallback_id
    if not job_id:
        raise UsageError(
            "this job has no id, so it could merge with another job in the same etcd. "
            "Pass --rdzv-id NAME, with the same name on every node."
        )
    parsed = [parse_endpoint(part.strip()) for part in (endpoint.strip() or "localhost").split(",")]
    protocols = {p for p in (conf.protocol, *(scheme for scheme, _ in parsed)) if p is not None}
    return Settings(
        job_id=parse_name("--rdzv-id", job_id),
        endpoints=tuple(address for _, address in parsed),
        tls_files=_tls_files(conf.tls_files, protocols),
        login=conf.login,
        asks_for_http="http" in protocols,
        uses_grpc=conf.uses_grpc,
        prefix=conf.prefix,
        submission=submission and parse_name("the submission", submission),
        connect_timeout=conf.read_timeout or Settings.connect_timeout,
        join_timeout=conf.join_timeout,
        node_lost=conf.node_lost,
        # Keep an embedded etcd's port free: after a takeover, every node forwards it.
        ports=Ports(conf.ports, reserved={port for _, (_, port) in parsed}),
    )


def _tls_files(files: Mapping[str, str], protocols: set[str]) -> Mapping[str, str] | None:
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
