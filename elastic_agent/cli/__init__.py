"""The `resilient` command. Only `resilient run` imports torch."""
