"""Any child process of the agent: a worker, a health check, a fork server or an etcd.

Each runs below a `keeper`, and `kept_process` is the agent's handle on it.
"""

# After this many seconds, the log says that a process is slow to die of SIGKILL.
SLOW_DEATH = 10.0
# After this many, a worker counts as stuck. A driver has taken 26 s to free one's pinned memory.
KILL_TIMEOUT = 120.0
