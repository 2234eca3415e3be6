"""A script's training state: `state` has the class that restores and commits it.

The `committer` takes a snapshot when the `schedule` or a `planned_stop` says so, through a
`pending_snapshot`. `sources` finds the step, which `loading` or `resharding` puts into the objects.
`deferred` does the same for a framework that does not hand its objects over at the start.
"""


# Do not move this: tracebacks show its full name, which `diagnose` and users' rules match.
class StateLostError(RuntimeError):
    """The job has made progress, and none of it can be restored."""
