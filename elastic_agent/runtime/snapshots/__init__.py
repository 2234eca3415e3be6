"""Snapshots as bytes in shared memory. Nothing here imports torch, or unpickles anything.

A `buffer` has one snapshot, and each rank has four `buffers`. They get `pages` within what
`memory` allows. `peers` carries snapshots between nodes.
"""
