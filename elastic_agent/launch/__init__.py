"""From torchrun's arguments to an exit code.

Every torchrun that is given `--agent` imports `flags` from here, so this file imports nothing.
"""
