"""An agent in a Slurm job. Start with `platform`. Slurm's commands are run unprivileged."""
