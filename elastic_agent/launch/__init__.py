"""Turns torchrun's arguments into a running agent, and its result into an exit code.

Every torchrun that is given `--agent` imports `flags` from here, so this file imports nothing.
"""
