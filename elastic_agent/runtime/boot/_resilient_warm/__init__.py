"""Warm start, inside a worker's interpreter. Standard library only, and outside our package.

`recorder` learns the imports, `preload` repeats them, `server` forks, and `hatch` hides the traces.
"""
