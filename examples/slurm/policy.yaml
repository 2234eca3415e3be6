# Replace each bad node with a helper job. Requeue the job if no helper starts, and at its time
# limit. See docs/how-to/slurm.md.
placement:
  provider: slurm
timeouts:
  stop_grace: 2m
health_check: [resilient, check-gpus]
