placement:
  provider: slurm # Replace bad nodes by helper jobs. Requeue if none starts, and at the time limit.
timeouts:
  stop_grace: 2m
health_check: [resilient, check-gpus]
