"""An agent in a Slurm job. It talks to Slurm by Slurm's commands, as an unprivileged user."""
