"""What runs inside a worker.

`boot` is loaded into every worker. The rest is for scripts that use `heartbeat` or `recoverable`,
which calls a function again in each round with the help of `recovery`, and gives it its `state`.
"""
