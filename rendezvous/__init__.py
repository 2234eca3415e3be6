"""Decides who is in the gang. This private package knows nothing of processes, YAML or schedulers.

`records` defines what is stored, and `core` makes every decision about it without any I/O. `member`
and `arbiter` do that I/O against a `store`, and `participant` wires them for one agent.
docs/internals/protocol.md describes the protocol.
"""
