"""What a job was launched with."""

from typing import Annotated

from pydantic import Field

from rendezvous.records.base import Count, FrozenModel


class Task(FrozenModel):
    """What an agent runs. A seat passes only between agents with the same task."""

    role: str
    script: str


class TaskArguments(FrozenModel):
    """What the seats of one task gave their script in the first round."""

    task: Task
    common: dict[str, str]  # as in `AgentRecord.arguments`
    varying: tuple[str, ...]  # the names of those that differed between the seats


class JobSpec(FrozenModel):
    """What a run was launched with."""

    size: Annotated[int, Field(ge=1)]
    workers_per_seat: Count  # 0 under the stock agent, which does not say
    version: str = "0.1.0"  # of torchrun-resilient, which up to that release did not store it
    submission: str | None = None
    command: str = ""  # a digest, because the script's arguments may hold secrets
    source: str = ""  # a digest of the script's text, with the modules beside it that it imports
    configuration: str = ""  # and one of the files that its arguments name
    # A summary of the policy. It is only compared with a newcomer's, and never acted on.
    policy: dict[str, str] = Field(default_factory=dict)
    # The scheduler's name for the job, which a requeue keeps though it is a new submission.
    queued_as: str = ""
    requeues: Count = 0

    @property
    def launch_line(self) -> "JobSpec":
        """These terms without what people change while a job runs: files and the installation."""
        return self.replace(source="", configuration="", version="")
