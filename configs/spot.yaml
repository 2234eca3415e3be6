# yaml-language-server: $schema=policy.schema.json
#
# Spot or preemptible instances: nodes come and go all day, and that is nobody's fault.

max_restarts: 5       # only the script's own failures use these up
max_repeats: 3

rules:
  # An instance that gets its notice in time is `preempted`, which is free already.
  # One that is taken away before its agent hears of it is `node_lost`.
  - name: instance-reclaimed
    when: {cause: [node_lost]}
    action: restart
    counts: false

timeouts:
  join: 6h            # capacity can take hours to come back
  stop_grace: 25s     # to save a checkpoint; keep it below your cloud's notice period

placement:
  reuse_after: 0s     # a new instance may come under the old one's name, so take it at once
