"""Which version of the user's files a job runs."""

from rendezvous.records.base import Count, Endpoint, FrozenModel, Port
from rendezvous.records.spec import Task


class CodeDigests(FrozenModel):
    source: str = ""  # of the script, and the modules that its import statements lead to
    configuration: str = ""  # of the files that the command line names


class CodeOrigin(FrozenModel):
    """Where an agent gets the files of one task."""

    task: Task
    digests: CodeDigests  # One is empty if the seats differed in it. Each node then uses its own.
    server: Endpoint | None = None  # an agent that has the files
    modules: Count = 0  # how many that agent has, which rises as its workers import more


class CodeVersion(FrozenModel):
    """The user's files, as the seats have read them when a round started."""

    round: Count
    origins: tuple[CodeOrigin, ...] = ()  # empty until every seat has read them

    def origin_of(self, task: Task) -> CodeOrigin | None:
        return next((origin for origin in self.origins if origin.task == task), None)


class Update(FrozenModel):
    """Edited code that is on trial."""

    previous: CodeVersion
    step: Count  # that the previous code had reached


class Undo(FrozenModel):
    """The state that the next round discards: what a version made of `step` during its trial."""

    version: Count
    step: Count


class Code(FrozenModel):
    """Which of the user's code a run runs. See `core.code` and `core.updates`."""

    current: CodeVersion | None = None
    is_outdated: bool = False  # An operator wants the next round to read the files again.
    update: Update | None = None
    undo: Undo | None = None
    failed_update: str = ""  # the warning, until a later update has passed
    written: tuple[str, ...] = ()  # files that the job itself writes, which are never kept
    changed: tuple[str, ...] = ()  # files that could not be kept, for which the job waits


class HeldCode(FrozenModel):
    """What one agent has of the user's code. `written` and `changed` are as in `Code`."""

    port: Port = 0  # where other agents fetch it
    versions: tuple[Count, ...] = ()  # by their rounds
    # These three describe the job's current version.
    digests: CodeDigests = CodeDigests()
    modules: Count = 0
    is_edited: bool = False  # The current version differs from the previous one.
    written: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
