"""What a job was launched with."""

from typing import Annotated

from pydantic import Field

from rendezvous.records.base import Count, FrozenModel


class Task(FrozenModel):
    """What an agent runs. A seat passes only between agents with the same task."""

    role: str
    script: str


class TaskArguments(FrozenModel):
    """The arguments that the seats of one task gave their script in the first round."""

    task: Task
    common: dict[str, str]  # as in `AgentRecord.arguments`
    varying: tuple[str, ...]  # the names of the arguments that differed between the seats


class JobSpec(FrozenModel):
    """What a run was launched with."""

    size: Annotated[int, Field(ge=1)]
    workers_per_seat: Count  # 0 under the stock agent, which does not say
    version: str = "0.1.0"  # of torchrun-resilient; release 0.1.0 did not store its version
    submission: str | None = None
    command: str = ""  # a digest, because the script's arguments may hold secrets
    source: str = ""  # a digest of the script and of the modules beside it that it imports
    configuration: str = ""  # a digest of the files that the arguments name
    policy: dict[str, str] = Field(default_factory=dict)  # a summary, to compare agents by
    queued_as: str = ""  # the scheduler's name for the job, which a requeue keeps
    requeues: Count = 0

    @property
    def launch_line(self) -> "JobSpec":
        """This spec without what people change while a job runs: files and the installation."""
        return self.replace(source="", configuration="", version="")
