"""The shared memory that has a seat's snapshots. It is the agent's own, and lasts all rounds."""

import os
from collections import Counter

from elastic_agent.runtime.snapshot_server.client import STEP_BYTES
from elastic_agent.runtime.snapshots.buffer import step_of, update_of
from elastic_agent.runtime.snapshots.buffers import PER_RANK, Buffers
from rendezvous.records.state import HeldSnapshot
from rendezvous.util.net import Ports


class SnapshotMemory:
    def __init__(self, per_seat: int, ports: Ports) -> None:
        self.for_peers = ports.listen()  # Other nodes fetch snapshots and send copies here.
        self.steps = os.memfd_create("steps")
        self.fingerprints = os.memfd_create("fingerprints")
        self.buffers = [
            [os.memfd_create("snapshot") for _ in range(PER_RANK)] for _ in range(per_seat)
        ]
        self.files = [self.steps, self.fingerprints, *(fd for fds in self.buffers for fd in fds)]

    def last_step(self) -> int:
        data = os.pread(self.steps, STEP_BYTES * len(self.buffers), 0)
        steps = (data[at : at + STEP_BYTES] for at in range(0, len(data), STEP_BYTES))
        return max((int.from_bytes(step, "big") for step in steps), default=0)

    def whole_seats(self, state_number: int) -> tuple[HeldSnapshot, ...]:
        """Return the snapshots of that `State` which are here for every rank of a seat."""
        per_seat = len(self.buffers)
        parts = {
            (label.rank, label.version)
            for fds in self.buffers
            for label in Buffers(fds).whole()
            if label.series.endswith(f"/{state_number}")
        }
        ranks = Counter((rank // per_seat, version) for rank, version in parts)
        return tuple(
            HeldSnapshot(
                seat=seat, version=version, step=step_of(version), update=update_of(version)
            )
            for (seat, version), count in sorted(ranks.items())
            if count == per_seat
        )

    def close(self) -> None:
        self.for_peers.close()
        for fd in self.files:
            os.close(fd)
