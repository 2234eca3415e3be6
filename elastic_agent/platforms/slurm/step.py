"""The job step that an agent is a task of, as Slurm's variables describe it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

# A helper job inherits these variables, so that its agent counts as part of the parent's step. Its
# workers see the parent's job id too, which scripts often name their checkpoints after.
INHERITED = (
    "SLURM_JOB_ID",
    "SLURM_JOBID",
    "SLURM_JOB_NAME",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_SUBMIT_DIR",
    "SLURM_STEP_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_STEP_NUM_NODES",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LAUNCH_NODE_IPADDR",
    "SLURM_SRUN_COMM_PORT",
)
# Set in a helper job only: its own job id, and the address of the agent that has submitted it.
HELPER_ID = "RESILIENT_HELPER_JOB_ID"
HELPER_PEER = "RESILIENT_HELPER_PEER"


@dataclass(frozen=True)
class JobStep:
    job: str
    # The id to pass to Slurm's commands. For an array's last task, `job` names the whole array.
    reference: str
    number: str
    requeues: int
    node_list: str
    nodes: int
    tasks: int
    task: int | None  # this agent's number. A helper has none.
    node: str
    helper_id: str | None
    srun: tuple[str, int] | None  # where the step's srun listens
    folder: str  # where the job was submitted from

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "JobStep | None":
        """Return None for an agent that srun has not started."""
        if not (environ.get("SLURM_STEP_NODELIST") and environ.get("SLURMD_NODENAME")):
            return None
        job, helper_id = environ["SLURM_JOB_ID"], environ.get(HELPER_ID)
        array, index = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
        host, port = environ.get("SLURM_LAUNCH_NODE_IPADDR"), environ.get("SLURM_SRUN_COMM_PORT")
        return cls(
            job=job,
            reference=f"{array}_{index}" if array and index else job,
            number=environ.get("SLURM_STEP_ID", "0"),
            requeues=requeues_in(environ),
            node_list=environ["SLURM_STEP_NODELIST"],
            nodes=int(environ.get("SLURM_STEP_NUM_NODES", 1)),
            tasks=int(environ.get("SLURM_STEP_NUM_TASKS", 1)),
            task=None if helper_id else int(environ.get("SLURM_PROCID", 0)),
            node=environ["SLURMD_NODENAME"],
            helper_id=helper_id,
            srun=(host, int(port)) if host and port else None,
            folder=environ.get("SLURM_SUBMIT_DIR", "."),
        )

    @property
    def success_file(self) -> str:
        return os.path.join(self.folder, f"slurm-{self.job}.{self.number}.succeeded")


def requeues_in(environ: Mapping[str, str]) -> int:
    return int(environ.get("SLURM_RESTART_COUNT") or 0)
