"""Transfers keep the network's queues short."""

import json
import select
import socket
import struct
import subprocess
import sys

import pytest

from elastic_agent.runtime.snapshots.pacing import PacedSender
from elastic_agent.runtime.threads import in_thread
from tests.support.cluster import ROOT, until


def can_limit_a_link():
    trial = "unshare --net tc qdisc add dev lo root tbf rate 1mbit burst 32k latency 1s"
    return subprocess.run(trial, shell=True, capture_output=True, check=False).returncode == 0


@pytest.mark.long
def test_eight_transfers_leave_a_deep_queue_almost_empty():
    if not can_limit_a_link():
        pytest.skip("needs network namespaces and tc's tbf")
    command = ["unshare", "--net", sys.executable, "-m", "tests.snapshots.bottleneck"]
    output = subprocess.check_output([*command, "--mbit=200", "--seconds=2"], cwd=ROOT)
    # Without pacing, about 6% of all bytes wait in the queue, and with it about 1%.
    assert json.loads(output)["median_queued"] < 0.025


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with socket.create_connection(listener.getsockname()) as ours:
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            with listener.accept()[0] as theirs:
                yield ours, theirs


def test_a_sender_times_out_if_nothing_is_delivered(ends):
    ends[0].settimeout(0.2)
    with pytest.raises(TimeoutError):
        PacedSender(ends[0], 0).send(memoryview(bytes(32 << 20)))


def test_a_sender_without_a_timeout_notices_a_reset(ends):
    ours, theirs = ends
    sender = PacedSender(ours, 0)
    sending = in_thread(lambda: sender.send(memoryview(bytes(32 << 20))))
    until(lambda: select.select([theirs], [], [], 0)[0], "the first bytes")
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    theirs.close()
    assert isinstance(sending.exception(60), ConnectionError)
