"""A script's training state. `state` has the public `State`, and the `Engine` behind it.

`sources` finds the step to resume at, which `loading` or `resharding` puts into the objects.
`committer` takes a snapshot when the `schedule` or a `planned_stop` calls for one. `deferred` runs
the same engine for a framework that does not hand its objects over at the start.
"""


# Do not move this class: tracebacks show its full name, which `diagnose` and users' rules match.
class StateLostError(RuntimeError):
    """The job has made progress, and none of it can be restored."""
