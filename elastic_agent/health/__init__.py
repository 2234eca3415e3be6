"""Probes this node: its GPUs, its kernel log, and its links to the other nodes."""
