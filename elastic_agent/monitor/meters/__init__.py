"""Measures what the workers use of this node's CPUs, GPUs, disks and networks."""

from elastic_agent.monitor.meters.local import LocalMeter

__all__ = ["LocalMeter"]
