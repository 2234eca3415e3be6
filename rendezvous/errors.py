"""Errors whose message is written for the user, and is shown without a traceback."""


class ResilientError(Exception):
    """The message names the cause and, where there is one, the fix."""


class UsageError(ResilientError, ValueError):
    """What was asked for cannot be done. Nothing was started or changed."""


class ExcludedError(ResilientError):
    """This node is not to be used."""


class RecordError(ResilientError):
    """A stored record is missing, corrupt, or in a newer format."""
