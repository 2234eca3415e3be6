# yaml-language-server: $schema=policy.schema.json
#
# A restart policy for a job that runs on thousands of GPUs for weeks, where hardware fails daily.
# It excludes bad nodes, and ends the job only for errors that would happen on any node.
# Start more agents than --nnodes, so that a spare can replace a bad node at once.
# docs/reference/policy.md explains each key.

max_restarts: 20
reset_after: 30m      # refill the budget sooner, as a large job seldom runs an hour without a fault
max_repeats: 3        # the same Python exception in three rounds in a row is a bug in the script
backoff: 10s          # pause between repeated restarts, whatever the cause, to protect the storage

rules:
  # A hardware fault says nothing about the script, so the restart does not use the budget.
  # This cannot loop for ever, because each such fault excludes a node.
  - name: bad-hardware
    when: {cause: [hardware]}
    action: replace_node
    counts: false

  # By default, a Python exception never excludes a node. But an I/O error (errno 5) or a read-only
  # file system (errno 30) on a local disk means that the node is broken.
  # Replace /scratch and /local with the mount points of your nodes' own disks.
  - name: disk-failure
    when: {stderr: 'OSError: \[Errno (5|30)\].*/(scratch|local)/'}
    action: replace_node

  # No restart can fix a syntax error.
  - name: broken-script
    when: {stderr: '^(SyntaxError|IndentationError): '}
    action: fail_job

timeouts:
  join: 2h            # leave time to repair a node once the spares are used up
  node_lost: 45s      # tolerate a short network stall, because a false alarm restarts every rank
  stop_grace: 2m      # leave time to save a large checkpoint in a planned stop
  health_check: 3m    # the check below is slow, because it starts CUDA on each GPU in turn

placement:
  reuse_after: 5m     # wait this long for another node before reusing one that has just dropped out

# A node with no GPU fails this check, so remove the line to try this policy on CPUs.
health_check: [resilient, check-gpus]

# To be told about restarts and failures, name a program of your own:
# notify: [/opt/ops/page-on-call, --team, pretraining]
