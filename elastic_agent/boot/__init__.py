"""Code that every worker loads, because the agent puts this folder on its PYTHONPATH.

A worker may run a Python that does not have our package, so these modules import only the standard
library. Their names are top-level there, which is why they begin with `_resilient`.
"""
