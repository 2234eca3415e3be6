"""Redirects a script to the round's store if it asks for the launch line's master address.

Stock torchrun has its store at that address, so scripts take it as `--dist-url`, or put it in
`MASTER_PORT`. Here each round has a new store, and that port may belong to the embedded etcd. This
module wraps the constructor of torch's `TCPStore`, which every way to connect ends up calling.
"""

from __future__ import annotations

import os
import socket

TYPE_CHECKING = False  # every worker imports this, and not every worker imports `typing`
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "TORCHRUN_RESILIENT_STOCK_STORE"  # "HOST PORT" of stock torchrun's store

# The round's store, remembered here because the script may change MASTER_ADDR and MASTER_PORT.
address, port = "", 0


def begin_round() -> None:
    global address, port
    address, port = os.environ.get("MASTER_ADDR", ""), int(os.environ.get("MASTER_PORT") or 0)


def install() -> None:
    if stock := os.environ.pop(VARIABLE, "").split():
        __import__("_resilient_import_hook").after_import(
            "torch.distributed.rendezvous",
            "TCPStore",
            lambda store_class: _redirect(store_class, stock[0], int(stock[1])),
        )


def _redirect(store_class: Any, stock_host: str, stock_port: int) -> Any:
    construct = store_class.__init__

    def is_the_rounds(host: object, asked_port: object) -> bool:
        if (host, asked_port) == (address, port) or asked_port not in (stock_port, port):
            return False
        return bool(_addresses(str(host)) & (_addresses(stock_host) | _addresses(address)))

    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        names = ("host_name", "port", "world_size", "is_master")
        given = dict(zip(names, args)) | kwargs  # noqa: B905 (Python 3.9 has no `strict`)
        if is_the_rounds(given.get("host_name"), given.get("port")):
            first = (address, port, given.get("world_size"), False)
            args = (*first, *args[len(names) :])
            kwargs = {name: value for name, value in kwargs.items() if name not in names}
        construct(self, *args, **kwargs)

    store_class.__init__ = __init__
    return store_class


def _addresses(host: str) -> set[str]:
    """Return the host's name and addresses, plus "here" if an address belongs to this machine."""
    found = {host}
    try:
        for family, kind, _, _, place in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            found.add(str(place[0]))
            with socket.socket(family, kind) as trial:
                trial.bind(place)
                found.add("here")
    except (OSError, UnicodeError):
        pass
    return found
