"""Notices a training step with a wrong result, and keeps that result out of every saved state.

`checker` ties the parts together. `signs` takes a few values of each step, `weights` checks all
parameters and optimizer state, `replicas` compares the ranks, and `findings` tells the agent.
"""
