"""Errors about a job's state. `diagnose` and its signatures match these classes by name."""

LATE_RANKS = (
    "the ranks did not all come to the last save in time. If they end far apart, call "
    "state.close() right after the loop"
)


class Cancelled(Exception):
    """Another rank has abandoned the operation that this rank waits for, as when it exits."""


class PeerLostError(ConnectionError):
    """The node that has this rank's copy does not answer."""


class NoRoomError(RuntimeError):
    """The snapshots do not fit into memory."""


class UnfitNodeError(RuntimeError):
    """This node lacks something that the job's state needs, and that other nodes have had."""


class SaveError(RuntimeError):
    """A checkpoint could not be saved."""


class DamageError(ValueError):
    """A file of a checkpoint is missing, or is not as it was saved."""


class DiskError(OSError):
    """The state may be on the disk, and cannot be read now. The script is not at fault."""


class SnapshotsStopped(BaseException):
    """No further snapshot can be taken, although the script still commits.

    This is not an `Exception`, so that a loop that skips failed steps cannot train on unprotected.
    """


class HolderLostError(RuntimeError):
    """The snapshot server has died, or does not answer."""


def last_line(error: BaseException) -> str:
    # torch.save hides a full disk behind an error of its own about a position in the file.
    if type(error) is RuntimeError and isinstance(error.__context__, OSError):
        error = error.__context__
    return (str(error).strip() or repr(error)).splitlines()[-1]
