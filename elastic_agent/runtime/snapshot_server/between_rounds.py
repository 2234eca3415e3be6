"""The agent's child that saves a snapshot while no workers run, on the arbiter's request.

Each rank's part is written by whichever agent first claims it. An agent that has only a copy waits
a moment before it claims, so copies are used only for seats that have lost their agent.
`workers.snapshot_server` is the agent's end.

    from the agent      to the agent
    a `Setup`           ["progress"]
                        ["published"], before torch's metadata is written
                        ["warning", text]
                        ["done", an error or ""]
"""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from elastic_agent.runtime.checkpoints.access import retrying
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.errors import Cancelled, last_line
from elastic_agent.runtime.local_channel import LocalChannel
from elastic_agent.runtime.snapshot_server import set_up_process
from elastic_agent.runtime.snapshot_server.activity import Activity
from elastic_agent.runtime.snapshots.buffer import Label, step_of
from elastic_agent.runtime.snapshots.buffers import Buffers
from elastic_agent.runtime.threads import in_thread

if TYPE_CHECKING:
    from torch.distributed import Store

_OWNERS_HEAD_START = 2.0


class Setup(NamedTuple):
    version: str
    session: str
    size: int  # in ranks
    folder: str
    keep: int
    keep_every: int | None
    run: str
    meeting: tuple[str, int, str, str] | None  # `MeetingStore`'s arguments; None for one agent
    buffers: list[list[int]]  # descriptors, by local rank


def _save(setup: Setup, activity: Activity, report: Callable[..., None]) -> None:
    """Write this agent's parts."""
    with activity.of_this_thread():
        import torch.distributed as dist

        import elastic_agent.runtime.checkpoints.saver  # noqa: F401
        from elastic_agent.runtime.meeting_store import MeetingStore

    # No timeout is needed here: the agent limits the wait for the store's host.
    store = MeetingStore(*setup.meeting, math.inf) if setup.meeting else dist.HashStore()
    parts = [
        in_thread(partial(_write_part, setup, activity, report, store, buffers, label))
        for buffers in map(Buffers, setup.buffers)
        for label in buffers.whole()
        if label.version == setup.version
    ]
    for part in parts:
        part.result()


def _write_part(
    setup: Setup,
    activity: Activity,
    report: Callable[..., None],
    store: "Store",
    buffers: Buffers,
    label: Label,
) -> None:
    from elastic_agent.runtime.checkpoints.saver import Saver
    from elastic_agent.runtime.store_collectives import StoreCollectives

    collectives = StoreCollectives(store, setup.session, label.rank, setup.size)
    activity.share_through(collectives)
    if label.version not in buffers.versions(label.series, label.rank, buffers.own):
        time.sleep(_OWNERS_HEAD_START)
    claim = os.urandom(8).hex()
    if collectives.put_if_new(f"writer/{label.rank}", claim) != claim:
        return
    snapshot = buffers.read(label.series, label.rank, label.version)
    folder = Folder(setup.folder)
    # No round is running, so save as the writer that the last round has registered.
    writers = [retrying(folder.writer)] if label.rank == 0 else []
    saver = Saver(
        folder,
        setup.keep,
        setup.keep_every,
        writers,
        setup.run,
        collectives,
        on_write=activity.note_write,
        warn=partial(report, "warning"),
    )
    with activity.of_this_thread():
        saver.save("save", step_of(label.version), snapshot)
        if label.rank == 0:
            report("published")
        saver.add_metadata()


def main(channel: int) -> None:
    set_up_process()
    agent, activity = LocalChannel(socket.socket(fileno=channel)), Activity()
    setup = Setup._make(agent.receive())

    def report(*message: str) -> None:
        agent.send(message)

    in_thread(partial(activity.watch, partial(report, "progress"), threading.Event()))
    try:
        _save(setup, activity, report)
        report("done", "")
    except Cancelled:
        report("done", "the agents have lost the store in which they met")
    except Exception as error:
        report("done", last_line(error))
    agent.receive()  # The agent ends this child when the request is closed.
    os._exit(0)  # A thread that is inside torch would abort an ordinary exit.
