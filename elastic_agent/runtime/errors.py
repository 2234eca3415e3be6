"""Errors about a job's state. `diagnose` and its signatures match these classes by name.

The docstrings of those that users can meet are published in `docs/reference/python-api.md`.
"""

LATE_RANKS = (
    "not all ranks reached the last save in time. If they end far apart, call state.close() right "
    "after the loop"
)


class Cancelled(Exception):
    """Another rank has abandoned the operation that this rank waits for, as when it exits."""


class PeerLostError(ConnectionError):
    """The node that holds the replica of this rank's snapshot has gone, or does not answer.

    The job restarts, and this rank counts as having only witnessed the fault. There is nothing to
    fix on this node: `resilient history` names the cause of the restart.
    """


class NoRoomError(RuntimeError):
    """The snapshots do not fit into the host memory of the machine or its cgroup.

    The job fails without a restart, and the message gives the sizes. Give the job more memory, or
    pass less state to `restore`. If the job has already made progress, the worker raises a plain
    `MemoryError` instead and the job restarts, because another node may have room.
    """


class UnfitNodeError(RuntimeError):
    """This node cannot see `checkpoint_dir`, although the job's other nodes can.

    This counts as a hardware fault, so by default the node is excluded. Mount the file system on
    the node, and run `resilient revive NODE`.
    """


class SaveError(RuntimeError):
    """The last checkpoint could not be saved when the `State` or the storage was closed.

    The job fails without a restart, and the message includes the disk's error. Fix the disk and
    launch the job again, which resumes from the previous checkpoint. A periodic save that fails
    raises nothing: training continues, and the job sends a `save_failed` event.
    """


class DamageError(ValueError):
    """A file of a checkpoint is missing, is incomplete or fails its checksum.

    A restore normally handles this error itself: it prints a warning, and falls back to the
    previous checkpoint. If the error does reach your script, move the damaged checkpoint out of
    `checkpoint_dir`.
    """


class DiskError(OSError):
    """The checkpoint folder cannot be used, and there is no snapshot in memory to resume from.

    The job restarts and tries again, within its restart budget. Check the file system, and that
    every rank can read and write the folder.
    """


class SnapshotsStopped(BaseException):
    """No further snapshot can be taken, although the script is still training.

    Usually the script has caught an earlier error from `commit`: either a failed snapshot, or ten
    refused steps in a row. The other causes are that NCCL has failed, or that the default process
    group was destroyed during a snapshot. The job restarts. Remove the handler around `commit`, and
    keep the process group until the `State` is closed.

    `except Exception` does not catch this error, so a loop that skips failed steps cannot continue
    without protection.
    """


class BadStepError(RuntimeError):
    """A step has turned finite parameters or optimizer state into NaN or infinity.

    Nothing from that step on is saved, so the next launch resumes from the last good checkpoint.
    Under the resilient agent a script does not normally see this error, because the agent ends the
    round and repeats the step. The error is also raised if an update was to be skipped, and the
    script has changed its parameters without the `step` method of a torch optimizer.
    """


class HolderLostError(RuntimeError):
    """The agent's snapshot server, a child process named `resilient-hold`, has died or is frozen.

    The job restarts with a new server, and the snapshots survive, because their memory belongs to
    the agent. The agent's log says how the server ended. If the kernel's out-of-memory killer ended
    it, give the job more memory.
    """


def last_line(error: BaseException) -> str:
    # torch.save hides a full disk behind an error of its own about a position in the file.
    if type(error) is RuntimeError and isinstance(error.__context__, OSError):
        error = error.__context__
    return (str(error).strip() or repr(error)).splitlines()[-1]
