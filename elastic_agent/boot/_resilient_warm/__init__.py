"""Warm start, inside a worker's interpreter.

In the fork server every import comes before all of the user's code. So an import is preloaded only
if the user's code has done nothing before it that it could see, or if it is torch's own.

`recorder` learns those imports, with the help of `user_code`. `preload` repeats them, `server`
forks workers, and `fresh_start` makes each look like a new process.
"""
