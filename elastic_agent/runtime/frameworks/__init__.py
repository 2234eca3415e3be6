"""Snapshots for scripts whose training loop is a framework's.

`trainers` has `prepare_trainer`, which hands over to `hugging_face`, `lightning` or `torchtitan`.
Those choose what to resume from through `resumption`, and find their place in the data through
`replay`. `storage` serves `torch.distributed.checkpoint`. A framework is imported only by the
modules that are named for it.
"""
