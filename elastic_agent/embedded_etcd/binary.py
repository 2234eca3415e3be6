"""Finds the etcd binary, and builds its command line and environment."""

import os
import shutil
import sys

HOW_TO_GET_ETCD = (
    "Install 3.4 or later with `apt-get install etcd-server` or `conda install -c conda-forge "
    "etcd`. Without root or conda, take the file `etcd` from a release archive at "
    f"github.com/etcd-io/etcd/releases, and put it into {os.path.dirname(sys.executable)}. Or use "
    "a running etcd server with --rdzv-backend etcd --rdzv-endpoint HOST:2379."
)


def find_etcd() -> str | None:
    """Look on PATH, and then beside Python, whose environment may not have been activated."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    return shutil.which("etcd", path=os.pathsep.join(folders))


def etcd_command(binary: str, data_dir: str, client_url: str, peer_url: str) -> list[str]:
    return [
        *(os.path.abspath(binary), "--data-dir", data_dir, "--listen-peer-urls", peer_url),
        *("--listen-client-urls", client_url, "--advertise-client-urls", client_url),
    ]


def etcd_environment() -> dict[str, str]:
    """Drop ETCD_ variables, which override flags, and proxies, which get etcd's calls to itself."""
    return {
        name: value
        for name, value in os.environ.items()
        if name == "ETCD_UNSUPPORTED_ARCH"
        or not (name.startswith("ETCD_") or name.lower().endswith("_proxy"))
    }
