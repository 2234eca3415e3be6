"""The training state of a recoverable script: `state` commits and restores it.

A commit takes a `snapshot`, keeps it in `replicas` on this rank and one other, and now and then
saves it to `disk`. The ranks pick the step to restore through an `agreement`.
"""


# Do not move this: tracebacks show its full name, which `diagnose` and users' rules match.
class StateLostError(RuntimeError):
    """The job has made progress, and none of it can be restored."""
