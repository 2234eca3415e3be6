"""Warm start, inside a worker's interpreter.

`recorder` learns the imports, `preload` repeats them, `server` forks workers, and `fresh_start`
makes each look like a new process, with the help of `effects`.
"""
