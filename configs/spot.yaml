# yaml-language-server: $schema=policy.schema.json
#
# A restart policy for spot or preemptible instances. Losing a node is routine there, so it does not
# use the restart budget, and the job waits for hours for a replacement.
# docs/reference/policy.md explains each key.

max_restarts: 5       # only crashes, hangs and hardware faults use this budget
max_repeats: 3        # the same Python exception in three rounds in a row is a bug in the script

rules:
  # If the agent gets SIGTERM before its instance is reclaimed, the cause is `preempted`, which does
  # not use the budget. If the instance vanishes without notice, the cause is `node_lost`.
  # This rule keeps that case out of the budget too.
  - name: instance-reclaimed
    when: {cause: [node_lost]}
    action: restart
    counts: false

timeouts:
  join: 6h            # capacity can take hours to come back
  stop_grace: 25s     # the time to save a checkpoint; keep it below your cloud's notice period

placement:
  reuse_after: 0s     # a new instance may have the lost one's name, so accept that name at once
