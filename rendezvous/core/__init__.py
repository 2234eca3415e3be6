"""The job's decisions, as pure functions.

`admission` decides about an agent that arrives, and `decide` about all that follows. Nothing here
does I/O or reads a clock, so the same code runs against etcd and in the simulation.
"""
