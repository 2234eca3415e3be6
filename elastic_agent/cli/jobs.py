"""What the commands that act on a job share: finding it in etcd."""

import asyncio
import contextlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rendezvous.errors import ResilientError, UsageError
from rendezvous.keys import Keys
from rendezvous.records import Job
from rendezvous.roster import Roster
from rendezvous.settings import etcd_settings, parse_conf
from rendezvous.store import Store, StoreError

T = TypeVar("T")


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


def with_job(args: Namespace, action: Callable[[Store, Keys, Roster, Job], Awaitable[T]]) -> T:
    if not args.rdzv_id:
        raise UsageError("say which job, with --rdzv-id or PET_RDZV_ID.")
    settings = etcd_settings(args.rdzv_endpoint, args.rdzv_id, parse_conf(args.rdzv_conf), {})

    async def act() -> T:
        with contextlib.closing(settings.open_store()) as store:
            roster = Roster(store, settings.keys)
            await roster.load()
            if (job := roster.one(Job)) is None:
                raise ResilientError(
                    f"there is no job {settings.job_id!r} under {settings.prefix} in this etcd. "
                    "Check --rdzv-id, --rdzv-endpoint and etcd_prefix in --rdzv-conf."
                )
            return await action(store, settings.keys, roster, job)

    try:
        return asyncio.run(act())
    except StoreError as error:
        raise ResilientError(f"{error}. Check --rdzv-endpoint, and that etcd is running.") from None
