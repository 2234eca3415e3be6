"""Errors whose message is written for the user, and is shown without a traceback."""


class ResilientError(RuntimeError):
    """An operation on a job has failed, as when etcd does not answer or the job is unknown.

    The message names the cause and, where there is one, the fix. This is the base class of the
    other errors of `JobClient` and `ResilientAgent`.
    """


class UsageError(ResilientError, ValueError):
    """An argument, flag or policy is invalid, or the job has refused this agent.

    Nothing was started or changed. Correct the setting that the message names. A retry without a
    change fails in the same way.
    """


class ExcludedError(ResilientError):
    """This agent's node is excluded from the job, which continues on other nodes.

    The message gives the reason. Repair the node, run `resilient revive NODE`, and start the agent
    again.
    """


class RecordError(ResilientError):
    """One of the job's records in etcd is corrupt.

    Delete the key that the message names, or launch the job with another `--rdzv-id`.
    """


class NewerFormatError(RecordError):
    """A newer release of torchrun-resilient wrote one of the job's records in etcd.

    The record is left unchanged. Upgrade torchrun-resilient, or use another `--rdzv-id`.
    """


class UnreachableError(UsageError):
    """etcd did not answer, or did not admit this agent, while the agent was joining the job.

    Check the endpoint and the credentials, and that etcd is running. `resilient doctor` tests the
    connection. An outage after the agent has joined does not raise this error.
    """


class ProviderError(ResilientError):
    """The provider could not do what was asked. The message says what is missing."""


class RecreateError(ResilientError):
    """This agent must exit, so that its scheduler creates a new one while the job continues.

    The usual cause is a policy rule with the action `recreate_all`. Exit with a code that makes
    your scheduler restart the program. torchrun exits with 201.
    """
