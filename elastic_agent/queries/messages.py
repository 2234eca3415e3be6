"""What a command asks an agent about its workers, and what the agent answers.

A connection carries one query and its reply, on the authenticated channel that snapshots use. That
channel's handshake has a nonce from each end, so a captured query cannot be replayed.
"""

from typing import Literal

from rendezvous.job_key import JobKey
from rendezvous.records.base import Count, FrozenModel

SERVICE = "queries"
# The most characters in a reply of one rank's stacks, or of one of its streams.
LONGEST_TEXT = 64 << 10

# A "silent" worker has not answered its probe, usually because it holds the GIL.
WorkerState = Literal["running", "silent", "stopped", "exited", "no_probe", "not_started"]


class Query(FrozenModel):
    wants: Literal["stacks", "output"]
    ranks: tuple[Count, ...]


class RankReply(FrozenModel):
    rank: Count
    state: WorkerState
    ended: str = ""  # how, as in "exited with code 1"
    stack: str = ""  # as the probe or faulthandler wrote it
    stdout: str = ""
    stderr: str = ""


class Reply(FrozenModel):
    round: Count  # the last one in which the agent started workers
    ranks: tuple[RankReply, ...]  # in the query's order


def secret_for(key: JobKey, job_id: str, agent: str) -> str:
    """Each agent has its own secret, so that one on a reused port cannot answer for another."""
    return key.derive("queries", job_id, agent)
