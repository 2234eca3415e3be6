"""What runs inside a worker, and beside it.

`boot` is loaded into every worker. The rest is for scripts that use `heartbeat`, `State` or
`recoverable`. `state` copies a script's objects into `snapshots` in shared memory. The `holder`
sends those to another node, and saves them as `checkpoints`. `recoverable` calls a function again
in each round, with the help of `recovery`. `frameworks` gives trainers the same snapshots.
"""
