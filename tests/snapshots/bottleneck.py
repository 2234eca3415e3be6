"""Times small messages beside eight transfers, through a slow link with a deep queue.

Run it in a network namespace of its own. It prints its results as JSON:

    unshare --net python -m tests.snapshots.bottleneck --mbit 1000 [--unpaced]
"""

import argparse
import contextlib
import ctypes
import json
import socket
import statistics
import subprocess
import time
from functools import partial

from elastic_agent.runtime.snapshots.channel import Channel
from elastic_agent.runtime.threads import in_thread
from tests.chaos.network import Network, ip

RANKS = 8
_CLONE_NEWNET = 0x40000000


def socket_in(namespace):
    def make():
        with open(namespace) as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0
        return socket.socket()

    return in_thread(make).result()  # Only that thread enters the namespace.


def measure(network, args):
    (sender, _), (receiver, address) = network.add("sender"), network.add("receiver")
    # The queue is in the bridge, as in a switch. The kernel keeps a queue on the sender short.
    queue = f"rate {args.mbit}mbit burst 256k latency {args.queue_ms}ms"
    ip(f"qdisc add dev receiver root tbf {queue}", program="tc")
    listener = socket_in(receiver)
    listener.bind((address, 0))
    listener.listen()

    def connect():
        ours = socket_in(sender)
        with contextlib.suppress(OSError):
            ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, args.congestion.encode())
        ours.connect(listener.getsockname())
        accepting = in_thread(lambda: Channel(listener.accept()[0], "secret", is_caller=False))
        return Channel(ours, "secret", is_caller=True), accepting.result()

    size = int(args.mbit * 1e6 / 8 * args.seconds / RANKS)
    data, sink = memoryview(bytes(size)), memoryview(bytearray(size))
    (ping, pong), *pairs = (connect() for _ in range(1 + RANKS))
    began, transfers, round_trips, backlog = time.monotonic(), [], [], []
    for ours, theirs in pairs:
        send = ours.socket.sendall if args.unpaced else lambda data, to=ours: to.send_bytes([data])
        in_thread(partial(send, data))
        transfers.append(in_thread(partial(theirs.receive_bytes, [sink])))
    while not all(transfer.done() for transfer in transfers):
        sent = time.monotonic()
        ping.send("ping")
        pong.send(pong.receive())
        ping.receive()
        round_trips.append(1000 * (time.monotonic() - sent))
        backlog.append(queued())
        time.sleep(0.02)
    for transfer in transfers:
        transfer.result()
    return {
        "mbit": round(8e-6 * size * RANKS / (time.monotonic() - began)),
        "median_ms": round(statistics.median(round_trips), 1),
        "longest_ms": round(max(round_trips), 1),
        "median_queued": statistics.median(backlog) / (size * RANKS),  # as a share of all bytes
    }


def queued():
    shown = subprocess.check_output(["tc", "-s", "-j", "qdisc", "show", "dev", "receiver"])
    return json.loads(shown)[0]["backlog"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=1000)
    parser.add_argument("--queue-ms", type=int, default=3000)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--congestion", default="reno")
    parser.add_argument("--unpaced", action="store_true")
    with contextlib.closing(Network()) as network:
        print(json.dumps(measure(network, parser.parse_args())))
