"""The flags that say which job a command acts on."""

import os
from argparse import ArgumentParser, Namespace

from elastic_agent.client.job_client import JobClient
from elastic_agent.client.reading import command_settings
from elastic_agent.platforms.kubernetes.names import peers_of
from elastic_agent.platforms.kubernetes.pod import is_in_a_pod
from rendezvous.settings import Settings
from rendezvous.util.net import join_host_port

JOB_FLAGS_TITLE = "Connection flags"
_JOB_FLAGS = (
    (
        "rdzv_endpoint",
        "HOST:PORT",
        "The members of your etcd cluster, separated by commas. For an embedded etcd, the endpoint "
        "that the job was launched with. Default: `PET_RDZV_ENDPOINT`, or `PET_MASTER_ADDR` with "
        "`PET_MASTER_PORT`, or `localhost:2379`.",
    ),
    ("rdzv_id", "ID", "The job's id, as `resilient status` lists it. Default: `PET_RDZV_ID`."),
    (
        "rdzv_conf",
        "KEY=VALUE,...",
        "The options for etcd's TLS, login and key prefix that the job was launched with. "
        "Default: `PET_RDZV_CONF`.",
    ),
    ("rdzv_backend", "NAME", "Ignored. Accepted so that you can paste the flags of a launch."),
)


def add_job_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(JOB_FLAGS_TITLE)
    for name, metavar, text in _JOB_FLAGS:
        default = os.environ.get(f"PET_{name.upper()}", "")
        flags = (f"--{name.replace('_', '-')}", f"--{name}")
        group.add_argument(*flags, dest=name, metavar=metavar, default=default, help=text)


def endpoint_of(args: Namespace) -> str:
    """The flag's value, or else the job's first pods, which lead to its embedded etcd."""
    host, port = os.environ.get("PET_MASTER_ADDR"), os.environ.get("PET_MASTER_PORT", "")
    if args.rdzv_endpoint or not (host and port.isdecimal()):
        return str(args.rdzv_endpoint)
    peers = peers_of(host) if is_in_a_pod(os.environ) else []
    return ",".join(join_host_port(name, int(port)) for name in (host, *peers))


def settings_for(args: Namespace, fallback_id: str = "unnamed") -> Settings:
    return command_settings(endpoint_of(args), args.rdzv_id, args.rdzv_conf, fallback_id)


def client_for(args: Namespace) -> JobClient:
    return JobClient(endpoint_of(args), args.rdzv_id, args.rdzv_conf)
