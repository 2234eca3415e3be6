# yaml-language-server: $schema=policy.schema.json
#
# Every key with its default: this is the policy of a job that has no --restart-policy.
# Copy it and keep what you change. The reference is docs/policy.md.
# One thing differs: with max_restarts or max_repeats written out, a typo gets the whole budget.

version: 1
max_restarts: 5       # for the whole job; or unlimited
reset_after: 1h       # a round that lasts this long refills the budget
max_repeats: never    # fail once the same user-code error has ended this many rounds in a row
max_requeues: 20      # for a Slurm job that requeues itself; or unlimited
backoff: auto         # pauses only while all nodes fail alike; or a first pause, which doubles
success: all          # or rank0

# The first rule that matches decides. With no match, a hardware fault replaces the node,
# a preemption restarts for free, and anything else restarts.
rules: []

timeouts:
  join: auto          # for the seats to fill; auto is 30m, or no limit while a provider is asked
  node_lost: 20s      # the silence after which a node is lost
  hang: auto          # no progress on any rank; auto is the process group's own timeout
  stop_grace: 30s     # from the signal to SIGKILL in a planned stop
  crash_grace: 1s     # the same after a fault, unless the worker is saving
  health_check: 1m    # for the health check to end

placement:
  provider: auto      # spares, kubernetes, slurm or command; auto is kubernetes in a job's pod
  command: []         # a program and its arguments; it gets each request as JSON on stdin
  reuse_after: 30s    # how long to wait for another node before a lost one is used again
  share_exclusions: false  # tell the other jobs on this etcd of bad hardware, and avoid theirs

stragglers:
  action: report      # or replace, which moves the seat to a spare; or ignore
  ratio: 1.3          # how many times as slow as the median rank a straggler is
  window: 5m          # the time over which that is measured

health_check: []      # a program and its arguments; a node that alone fails it is excluded
notify: []            # a program and its arguments; it gets each event as JSON on stdin
warm_start: true      # fork workers from a process that has already done their imports
