"""Brings any data loader back to the middle of an epoch.

The loader begins that epoch again, with the random generators as they were then, and the batches
that are done are passed over. The last few are compared with their first run.

- `loader` has the wrapper that records and replays.
- `draws` logs the generators that the training process draws from while it fetches batches.
- `workers` skips batches without loading them, and carries over the worker processes' generators.
- `samples` tells one batch from another.
"""
