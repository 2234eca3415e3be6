"""Everything that depends on where an agent runs: a plain machine, Slurm or Kubernetes.

`plain.Platform` is the one interface to a scheduler, and `detection` picks its subclass. No other
part of the agent asks which scheduler there is.
"""
