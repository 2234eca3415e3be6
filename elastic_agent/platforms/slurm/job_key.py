"""The job key under Slurm: in the home folder if the nodes share that, else in the submit folder.

A node cannot tell for sure whether its home is shared: the file server sees a local disk where the
other nodes see NFS. So the submit folder gets a copy of the home's key, and not a new key. Agents
that decide differently then still have the same one.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from elastic_agent.platforms import key_files
from elastic_agent.platforms.slurm import commands
from rendezvous.errors import ProviderError
from rendezvous.job_key import JobKey

# Other types count as local. At worst, the submit folder then gets a needless copy.
_SHARED_FILE_SYSTEMS = {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs"}


def read_or_make(submit_folder: str) -> JobKey | None:
    in_submit_folder = key_files.in_folder(submit_folder)
    if key := next(key_files.existing([in_submit_folder]), None):
        return key
    in_home = key_files.read_or_make(key_files.in_home())
    if in_home and _file_system_of(Path(in_home.file)) in _SHARED_FILE_SYSTEMS:
        return in_home
    return key_files.read_or_make(in_submit_folder, in_home.text if in_home else None) or in_home


def existing_keys(environ: Mapping[str, str]) -> Iterator[JobKey]:
    """Look in the submit or current folder, and then in the folders of the user's jobs."""
    yield from key_files.existing([key_files.in_folder(environ.get("SLURM_SUBMIT_DIR", "."))])
    with contextlib.suppress(ProviderError):
        yield from key_files.existing(map(key_files.in_folder, commands.own_job_folders()))


def _file_system_of(path: Path) -> str:
    real_path = Path(os.path.realpath(path))
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[str(parent)] for parent in real_path.parents if str(parent) in types), "")
