"""Checks that a restart goes on exactly where the job was.

A restart repeats the step after its snapshot. So the `checker` has that step observed both times:
its first `module_calls`, and the `hidden_state` that a script may have forgotten to hand over. Each
`observation` becomes a small `fingerprint`, and `comparison` says how two of those differ. The
`budget` limits what the hooks may cost.
"""
