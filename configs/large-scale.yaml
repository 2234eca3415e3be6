# yaml-language-server: $schema=policy.schema.json
#
# Thousands of GPUs for weeks: hardware fails daily, so run spares, keep bad nodes out,
# and stop only for errors that no other node would cure.

max_restarts: 20
reset_after: 30m      # a large job seldom runs for hours without a fault
max_repeats: 3
backoff: 10s          # go easy on storage, also when only one rank fails at each start

rules:
  # This can happen only once for each node, and says nothing about the script.
  - name: bad-hardware
    when: {cause: [hardware]}
    action: replace_node
    counts: false

  # By default a Python exception never excludes a node. This one is the node's own trouble.
  - name: disk-failure
    when: {stderr: 'OSError: \[Errno (5|30)\].*/(scratch|local)/'}   # name your node-local disks
    action: replace_node

  - name: broken-script
    when: {stderr: '^(SyntaxError|IndentationError): '}
    action: fail_job

timeouts:
  join: 2h            # time to repair a node once the spares are used up
  node_lost: 45s      # a false alarm restarts every rank, so ride out a short network stall
  stop_grace: 2m      # a sharded checkpoint takes a while
  health_check: 3m    # it starts CUDA on each GPU in turn

placement:
  reuse_after: 5m     # prefer any other node to one that has just dropped out

# A node with no GPU fails this check.
health_check: [resilient, check-gpus]

# notify: [/opt/ops/page-on-call, --team, pretraining]
