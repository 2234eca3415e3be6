# An allocation cannot grow, so a job that has no spare left gives up soon, and is requeued.
timeouts:
  join: 5m
  stop_grace: 2m
health_check: [resilient, check-gpus]
