"""Checkpoints, in a folder that every rank can reach.

    step-000000100/about.json         the step, and the run that has saved it
    step-000000100/.metadata          what `torch.distributed.checkpoint` reads
    step-000000100/__R_0.distcp       the tensors that rank R has written
    step-000000100/rank-R/index.json  all of rank R's tensors, with their digests and places

The `saver` writes each rank's part, and `metadata` for all. `folder` gives a step its name, by one
rename, when every part is whole. `parts` reads them, in this format and the earlier ones. `merged`
joins all ranks' parts, for `export` and for another number of ranks. A `claim` keeps other jobs
out of the folder, and `writers` keeps earlier rounds out. `files` has the checks that need no
tensor, and `access` tells damage from a disk that fails.
"""
