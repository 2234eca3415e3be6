# yaml-language-server: $schema=policy.schema.json
#
# Every key of the restart policy, with its default. A job with no --restart-policy uses these
# values. Copy this file, and keep only the keys that you change.
# docs/reference/policy.md explains each key.
#
# Setting max_restarts or max_repeats, even to the default, has one side effect. A script that fails
# before it trains, as with a typo, then uses the whole budget instead of stopping after two rounds.

version: 1
max_restarts: 5       # the restart budget of the whole job, or unlimited
reset_after: 1h       # a round that lasts this long refills the budget
max_repeats: never    # fail once the same user-code error has ended this many rounds in a row
max_requeues: 20      # how many times a Slurm job may requeue itself, or unlimited
backoff: auto         # pause only during an apparent outage; a duration sets a pause that doubles
success: all          # which workers must exit 0: all, or rank0

# The first rule that matches a failure decides what happens. If none matches, the job restarts.
# A hardware fault then also excludes its node, and a preemption does not use the budget.
rules: []

timeouts:
  join: auto          # how long to wait for enough nodes; auto is normally 30m
  node_lost: 20s      # how long a node may be silent before it is declared lost
  hang: auto          # how long all ranks may make no progress; auto goes by the evidence
  stop_grace: 30s     # the time between the stop signal and SIGKILL in a planned stop
  crash_grace: 1s     # the time between SIGTERM and SIGKILL after a fault, if not saving
  health_check: 1m    # how long the health check may run

placement:
  provider: auto      # where replacement nodes come from: spares, kubernetes, slurm or command
  command: []         # a program that starts a new agent; it reads each request as JSON on stdin
  reuse_after: 30s    # how long to wait for another node before a lost node is used again
  share_exclusions: false  # share the list of broken nodes with the other jobs on the same etcd

# A straggler is a rank that is so slow that the others wait for it.
stragglers:
  action: report      # report, replace (move the work to a spare node) or ignore
  ratio: 1.3          # how many times slower than the median rank a straggler is
  window: 5m          # the period over which the ranks are compared

# A bad step turns the parameters or the optimizer's state into NaN or infinity.
bad_steps:
  action: fail        # if it repeats and no node is to blame: fail, skip (its update) or ignore
  max_skips: 10       # how many steps may be skipped in one run

health_check: []      # a program that exits 0 on a healthy node, such as [resilient, check-gpus]
notify: []            # a program to run for each event; it reads the event as JSON on stdin
warm_start: true      # restart faster by forking workers from a process that has done the imports
