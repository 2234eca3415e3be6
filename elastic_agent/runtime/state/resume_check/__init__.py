"""Checks that a restart resumes exactly where the job was.

A restart repeats the step after its snapshot, so the `checker` observes that step both times: its
first `module_calls`, and the `hidden_state` that a script may have forgotten to hand over. Each
`observation` becomes a small `fingerprint`, and `comparison` says how two fingerprints differ.
"""
