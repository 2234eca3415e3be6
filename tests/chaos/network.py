"""A network namespace for each node, joined by a bridge, so that one can really be cut off."""

import itertools
import os
import shutil
import subprocess

from tests.support.cluster import until

HUB = "10.77.0.1"
# Agents talk to each other on 10.77.0.0/16, and gloo on the network of this interface.
FABRIC_INTERFACE = "eth0:fabric"
# The packets that a node loses on their way to its peers, as matches of tc's `u32`.
LOSSES = {
    "all": ["u32 0 0"],
    "accepts": ["u8 0x12 0x12 at 33"],  # SYN and ACK
    "large": [
        f"u16 {1 << bit:#x} {1 << bit:#x} at 2" for bit in range(10, 16)
    ],  # by the bits of its size
    "fabric": ["ip dst 10.78.0.0/16"],
}


def is_allowed():
    if not (shutil.which("ip") and shutil.which("unshare") and shutil.which("nsenter")):
        return False
    trial = ["unshare", "--net", "ip", "link", "add", "hub", "type", "bridge"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def can_lose_packets():
    lines = [
        "ip link set lo up",
        "tc qdisc add dev lo clsact",
        f"tc {_drop('lo', 'u32 0 0', 'lo')}",
    ]
    trial = ["unshare", "--net", "sh", "-c", " && ".join(lines)]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def _drop(device, match, void):
    """More kernels can send a packet to a device that is down than have tc's own `drop`."""
    action = f"action mirred egress redirect dev {void}"
    return f"filter add dev {device} egress protocol ip prio 2 u32 match {match} {action}"


def ip(line, *, inside=None, program="ip"):
    prefix = ["nsenter", f"--net={inside}"] if inside else []
    subprocess.run([*prefix, program, *line.split()], check=True)


class Network:
    """Make it in a network namespace of its own, so that the machine's is left alone."""

    def __init__(self):
        for line in (
            "link set lo up",
            "link add hub type bridge",
            f"addr add {HUB}/16 dev hub",
            "link set hub up",
        ):
            ip(line)
        ip("link set hub address 02:00:00:00:00:01")  # or it changes as ports come and go
        self._holders = {}
        self._numbers = itertools.count(2)

    def add(self, node):
        """Return the path of the node's namespace, and its address."""
        high, low = divmod(next(self._numbers), 250)
        address = f"10.77.{high}.{low + 1}"
        self._holders[node] = holder = subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE
        )
        path = f"/proc/{holder.pid}/ns/net"
        until(lambda: os.readlink(path) != os.readlink("/proc/self/ns/net"))
        ip(f"link add name {node} master hub up type veth peer name eth0 netns {holder.pid}")
        for line in (
            "link set lo up",
            f"addr add {address}/16 dev eth0",
            f"addr add 10.78.{high}.{low + 1}/16 dev eth0 label {FABRIC_INTERFACE}",
            "link set eth0 up",
        ):
            ip(line, inside=path)
        return path, address

    def remove(self, node):
        self._holders.pop(node).communicate()

    def cut(self, node):
        ip(f"link set dev {node} nomaster")

    def split(self, *parts):
        """The nodes of each part reach only each other, until they are mended."""
        for part in parts:
            bridge = f"part{next(self._numbers)}"
            ip(f"link add {bridge} up type bridge")
            for node in part:
                ip(f"link set dev {node} master {bridge}")

    def mend(self, node):
        ip(f"link set dev {node} master hub")

    def lose(self, node, packets):
        """From now on the node loses those `LOSSES`. It still reaches etcd."""
        path = f"/proc/{self._holders[node].pid}/ns/net"
        ip("link add name void type bridge", inside=path)
        for line in (
            "qdisc add dev eth0 clsact",
            f"filter add dev eth0 egress protocol ip prio 1 u32 match ip dst {HUB}/32 flowid 1:1",
            *(_drop("eth0", match, "void") for match in LOSSES[packets]),
        ):
            ip(line, inside=path, program="tc")

    def close(self):
        for node in list(self._holders):
            self.remove(node)
