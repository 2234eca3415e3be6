"""Warm start: the part that runs in the fork server and in workers.

The fork server does its imports before any of the user's code runs. So it preloads an import only
if no earlier statement of the user's could affect that import, or if the import is part of torch.

`recorder` records those imports in a worker, with the help of `user_code`. `preload` repeats them
in the server, `server` forks workers, and `fresh_start` makes each look like a new process.
"""
