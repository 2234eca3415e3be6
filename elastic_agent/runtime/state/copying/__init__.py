"""Copies a snapshot's tensors into a buffer, most of them beside the next step.

Parameters and optimizer state normally change only in the optimizer's step. So the `copier` lets
their copy overlap with the next forward and backward passes, and makes only that step wait. A
script may still write to them earlier, so each overlapped copy is verified, by `on_host` (with
`page_watch`) or `on_gpu`. Both work on the address ranges that `batches` groups.
"""
