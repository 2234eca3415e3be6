"""Snapshots for scripts whose training loop is a framework's.

`trainers` has `prepare_trainer`, which hands over to `hugging_face` or to `lightning`. What those
two share is in `resumption`. `storage` serves `torch.distributed.checkpoint`. A framework is
imported only by the module that is for it.
"""
