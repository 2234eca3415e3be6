"""Runs the agent's child processes: workers, health checks, fork servers and etcd.

Each child runs below its own `keeper` process, and `kept_process` is the agent's handle on both.
"""

# After this many seconds, the log says that a process is slow to die of SIGKILL.
SLOW_DEATH = 10.0
# After this many seconds, a worker counts as stuck. A driver once took 26 s to free pinned memory.
KILL_TIMEOUT = 120.0
