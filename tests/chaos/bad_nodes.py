"""Faults that stay with a node, which must be out of the gang within two restarts."""

from functools import partial


def _flaw(name, storm, node):
    storm.cluster.write(f"flaw-{node}", name)


def _lose(packets, storm, node):
    storm.network.lose(node, packets)
    if packets == "accepts":  # That shows only when connections are made.
        assert storm.cluster.resilient("restart")[0] == 0


OF_WORKERS = {
    "node_crashes": partial(_flaw, "crashes"),
    "node_hangs": partial(_flaw, "hangs"),
    "node_is_slow": partial(_flaw, "is slow"),
}
OF_LINKS = {
    "cut_from_peers": partial(_lose, "all"),
    "accepts_nothing": partial(_lose, "accepts"),
    "drops_large_packets": partial(_lose, "large"),
    "bad_fabric_port": partial(_lose, "fabric"),
}
