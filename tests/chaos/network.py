"""A network namespace for each node, joined by a bridge, so that one can really be cut off."""

import itertools
import os
import shutil
import subprocess

from tests.support.cluster import until

HUB = "10.77.0.1"


def is_allowed():
    if not (shutil.which("ip") and shutil.which("unshare") and shutil.which("nsenter")):
        return False
    trial = ["unshare", "--net", "ip", "link", "add", "hub", "type", "bridge"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def ip(line, *, inside=None):
    prefix = ["nsenter", f"--net={inside}"] if inside else []
    subprocess.run([*prefix, "ip", *line.split()], check=True)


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
        for line in ("link set lo up", f"addr add {address}/16 dev eth0", "link set eth0 up"):
            ip(line, inside=path)
        return path, address

    def remove(self, node):
        self._holders.pop(node).communicate()

    def cut(self, node):
        ip(f"link set dev {node} nomaster")

    def mend(self, node):
        ip(f"link set dev {node} master hub")

    def close(self):
        for node in list(self._holders):
            self.remove(node)
