"""Which version of the user's files a job runs."""

from rendezvous.records.base import Count, Endpoint, FrozenModel, Port
from rendezvous.records.spec import Task


class CodeDigests(FrozenModel):
    source: str = ""  # of the script, and the modules that its import statements lead to
    configuration: str = ""  # of the files that the command line names


class CodeOrigin(FrozenModel):
    """Where an agent gets the files of one task."""

    task: Task
    digests: CodeDigests  # A digest is empty if the seats differed. Each node then uses its files.
    server: Endpoint | None = None  # an agent that has the files
    modules: Count = 0  # how many modules that agent has; rises as its workers import more


class CodeVersion(FrozenModel):
    """The user's files, as the seats read them when a round started."""

    round: Count
    origins: tuple[CodeOrigin, ...] = ()  # empty until every seat has read the files

    def origin_of(self, task: Task) -> CodeOrigin | None:
        return next((origin for origin in self.origins if origin.task == task), None)


class Update(FrozenModel):
    """Edited code that is on trial."""

    previous: CodeVersion
    step: Count  # the step that the previous code had reached


class Undo(FrozenModel):
    """Tells the next round to discard what a failed `version` trained after `step`."""

    version: Count
    step: Count


class Code(FrozenModel):
    """Which of the user's code a run runs. See `core.code` and `core.updates`."""

    current: CodeVersion | None = None
    is_outdated: bool = False  # an operator wants the next round to read the files again
    update: Update | None = None
    undo: Undo | None = None
    failed_update: str = ""  # a warning, kept until a later update has passed
    written: tuple[str, ...] = ()  # files that the job itself writes, which are never kept
    changed: tuple[str, ...] = ()  # files that could not be kept, for which the job waits


class HeldCode(FrozenModel):
    """What one agent has of the user's code. `written` and `changed` are as in `Code`."""

    port: Port = 0  # where other agents fetch the code
    versions: tuple[Count, ...] = ()  # named by their rounds
    digests: CodeDigests = CodeDigests()  # of the job's current version
    modules: Count = 0  # of the job's current version
    is_edited: bool = False  # the current version differs from the previous one
    written: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
