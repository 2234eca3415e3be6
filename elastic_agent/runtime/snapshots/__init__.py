"""Snapshots as bytes in shared memory. Nothing here imports torch, or unpickles anything.

A `buffer` holds one snapshot, and each rank has five `buffers`. `pages` allocates them, within the
limits that `memory` checks, and where `numa` says. `peers` carries snapshots between nodes, at
the speed that `pacing` allows.
"""
