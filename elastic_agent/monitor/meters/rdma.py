"""Counts the bytes that the node's InfiniBand, RoCE and EFA ports receive.

Sent bytes are left out, because they also grow while a port retransmits into a dead link.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# A port's first readable counter is used. Each is given with the bytes in its unit.
_COUNTERS = (
    ("counters/port_rcv_data", 4),
    ("hw_counters/rx_bytes", 1),  # AWS EFA
)


def read_ports(devices: Path = Path("/sys/class/infiniband")) -> dict[Path, int]:
    """Return the bytes received, by counter. This blocks, as the driver asks the firmware."""
    received = {}
    for port in devices.glob("*/ports/*"):
        for name, unit in _COUNTERS:
            with suppress(OSError, ValueError):  # A counter may read "N/A (no PMA)".
                received[port / name] = int((port / name).read_text()) * unit
                break
    return received


def received_between(before: Mapping[Path, int], after: Mapping[Path, int]) -> int:
    """A counter that has been reset adds nothing, and does not hide the other ports' traffic."""
    return sum(max(0, count - before.get(counter, count)) for counter, count in after.items())
