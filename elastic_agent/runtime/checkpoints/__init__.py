"""Checkpoints, in a folder that every rank can reach. A step has these files:

    step-000000100/about.json         the step, and the run that has saved it
    step-000000100/.metadata          what `torch.distributed.checkpoint` reads
    step-000000100/__R_0.distcp       the tensors that rank R has written
    step-000000100/rank-R/index.json  all of rank R's tensors, with their digests and places

`saver` writes each rank's part. When every part is whole, `folder` publishes the step with one
rename, unless a later round has taken the folder over. `metadata` then adds the file that only
torch needs. `claim` keeps other jobs out. `parts` reads all formats, and `merged` joins the ranks'
parts. `resized` reads for another number of ranks, guided by the `summary` in rank 0's index.
`files` has the checks that need no tensor, and `access` tells a damaged file from a failing disk.
"""
