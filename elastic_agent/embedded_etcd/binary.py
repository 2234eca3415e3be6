"""Finding the etcd that an agent runs when the job names none."""

import os
import shutil
import sys

HOW_TO_GET_ETCD = (
    "Install 3.4 or later with `apt-get install etcd-server` or `conda install -c conda-forge "
    "etcd`. Without root or conda, take the file `etcd` from a release archive at "
    f"github.com/etcd-io/etcd/releases, and put it into {os.path.dirname(sys.executable)}. "
    "Or name a running one with --rdzv-backend etcd --rdzv-endpoint HOST:2379."
)


def find_etcd() -> str | None:
    """On PATH, or beside a Python whose environment has not been activated."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    return shutil.which("etcd", path=os.pathsep.join(folders))
