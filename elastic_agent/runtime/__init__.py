"""What runs inside a worker.

`boot` is loaded into every one. The rest is for scripts that ask for it:

    recoverable   calls the function again in each round    link, groups, nccl
    state         commit and restore                        snapshot, vault, council, disk
"""
