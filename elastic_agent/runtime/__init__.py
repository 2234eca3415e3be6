"""The library that scripts use through `heartbeat`, `State` and `recoverable`.

`state` copies a script's objects into `snapshots` in shared memory. The `snapshot_server` sends
those to another node, and saves them as `checkpoints`. `recoverable` calls a function again in each
round, with the help of `recovery`. `frameworks` gives trainers the same snapshots.
"""
