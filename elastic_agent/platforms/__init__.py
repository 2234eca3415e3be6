"""Where an agent runs: on a plain machine, under Slurm, or in a Kubernetes pod.

`plain.Platform` lists all that depends on that, and `detection` picks the subclass. No other part
of the agent asks which scheduler there is.
"""
