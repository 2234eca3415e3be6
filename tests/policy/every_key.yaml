# Every key, with a value other than its default wherever there is one.
version: 1
max_restarts: 1200
reset_after: 1h30m
max_repeats: 3
max_requeues: 7
backoff: 2.5
success: rank0
rules:
  - name: bad config
    when:
      exit_codes: [2, 64]
    action: fail_job
  - name: défaut matériel
    when:
      signals: [SIGSEGV, SIGBUS]
      stderr: 'mlx5_\d+: link down'
      cause: [crash, node_lost]
    action: replace_node
    counts: false
timeouts:
  join: 10m
  node_lost: 5s
  hang: never
  stop_grace: 90
  crash_grace: 0.5s
  health_check: 2m
placement:
  provider: command
  command: [get-node]
  reuse_after: 1m
  share_exclusions: true
stragglers:
  action: replace
  ratio: 1.25
  window: 90s
bad_steps:
  action: skip
  max_skips: 4
health_check:
  - /opt/check
  - --level
  - "3"
notify: [/opt/notify, --channel, training alerts]
warm_start: false
