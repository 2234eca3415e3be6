"""A script's training state. `state` has the public `State`, and the `Engine` behind it.

`sources` finds the step to resume at, which `loading` or `resharding` puts into the objects.
`committer` takes a snapshot when the `schedule` or a `planned_stop` calls for one: `packing`
splits the objects, `copying` fills a buffer, and `agreement` follows the snapshot on all ranks.
`deferred` runs the same engine for a framework that does not hand its objects over at the start.
"""


# Do not move this class: tracebacks show its full name, which `diagnose` and users' rules match.
class StateLostError(RuntimeError):
    """The job had made progress, but no snapshot or checkpoint can be restored.

    Either a node was lost together with the node that held its replica and there is no checkpoint,
    or all checkpoints are damaged or were saved by another program. The job fails without a
    restart, so that it never starts from step 0 unnoticed. The message says how to start afresh.
    To prevent the error, set `checkpoint_dir`, or have the trainer save checkpoints.
    """
