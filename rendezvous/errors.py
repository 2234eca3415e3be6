"""Errors whose message is written for the user, and is shown without a traceback."""


class ResilientError(RuntimeError):
    """The message names the cause and, where there is one, the fix."""


class UsageError(ResilientError, ValueError):
    """What was asked for cannot be done. Nothing was started or changed."""


class ExcludedError(ResilientError):
    """This node is excluded from the job."""


class RecordError(ResilientError):
    """A stored record cannot be read."""


class NewerFormatError(RecordError):
    """A later version wrote the record, which must be left as it is."""


class UnreachableError(UsageError):
    """The store did not answer before this agent had joined."""


class ProviderError(ResilientError):
    """The provider could not do what was asked. The message says what is missing."""


class RecreateError(ResilientError):
    """The platform must re-create this agent, while the job goes on."""
