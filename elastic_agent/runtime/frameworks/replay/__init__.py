"""Brings any data loader back to the middle of an epoch.

- `wrap` chooses one of the two kinds of `loader.ResumableLoader`.
- `by_state` is for a loader that has `state_dict` and `load_state_dict`.
- `by_reading` is for any other. It begins the epoch again, with the random generators as they were
  then, passes over the batches that are done, and compares the last few with their first run.
- `draws` logs the generators that the training process draws from while it fetches batches.
- `workers` skips batches without loading them, and carries over the worker processes' generators.
- `samples` tells one batch from another.
"""
