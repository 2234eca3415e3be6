"""Snapshots and exact resumes for scripts whose training loop belongs to a framework.

`trainers.prepare_trainer` dispatches to `hugging_face`, `lightning` or `torchtitan`. Those adapters
choose the state to resume from with `resumption`, and restore the data position with `replay`.
`storage` serves `torch.distributed.checkpoint`. Only a framework's own adapter imports it.
"""
