"""What the commands that act on a job share."""

import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence

from elastic_agent.client.job_client import JobClient
from rendezvous.util.net import join_host_port
from rendezvous.util.text import printable


def add_job_flags(parser: ArgumentParser) -> None:
    for name, metavar, text in (
        ("rdzv_endpoint", "HOST:PORT", "etcd's members, with commas (default: localhost:2379)"),
        ("rdzv_id", "ID", "the job"),
        ("rdzv_conf", "KEY=VALUE,...", "as given to torchrun"),
        ("rdzv_backend", "NAME", "accepted, so that a launch line's flags can be pasted"),
    ):
        default = os.environ.get(f"PET_{name.upper()}", "")
        flags = (f"--{name.replace('_', '-')}", f"--{name}")
        parser.add_argument(*flags, dest=name, metavar=metavar, default=default, help=text)


def endpoint_of(args: Namespace) -> str:
    """In a pod of a PyTorchJob with a Master, that is where the job's etcd child is."""
    host, port = os.environ.get("PET_MASTER_ADDR"), os.environ.get("PET_MASTER_PORT", "")
    master = join_host_port(host, int(port)) if host and port.isdecimal() else ""
    return str(args.rdzv_endpoint or master)


def client_for(args: Namespace) -> JobClient:
    return JobClient(endpoint_of(args), args.rdzv_id, args.rdzv_conf)


def show(data: object, lines: Iterable[str], *, as_json: bool) -> None:
    """Names and workers' output are shown, and never obeyed, by the terminal."""
    print(json.dumps(data, indent=2) if as_json else "\n".join(map(printable, lines)), flush=True)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(40, max(map(len, column))) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
