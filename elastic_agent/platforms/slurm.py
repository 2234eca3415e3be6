"""An agent in a Slurm allocation."""

from collections.abc import Mapping

from elastic_agent.platforms.plain import Platform


class Slurm(Platform):
    # Nothing re-creates an agent under Slurm, and srun may end the whole step when one exits.
    idles_when_excluded = True

    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(environ)
        step = environ.get("SLURM_STEP_ID", "batch")
        requeues = environ.get("SLURM_RESTART_COUNT", "0")
        self.submission = f"slurm-{environ['SLURM_JOB_ID']}.{step}.{requeues}"
