"""Who is in the gang. This package knows nothing of processes, YAML or schedulers, and is private.

`records` defines what is stored, and `core` makes every decision about it without any I/O. `member`
and `arbiter` do that I/O against a `store`, and `participant` wires them for one agent.
docs/protocol.md describes the protocol.
"""
