# yaml-language-server: $schema=policy.schema.json
#
# A restart policy for development and CI. A crash or a hang ends the job at once, and the agent
# prints the traceback. The job restarts only after a lost node, a hardware fault or a preemption.
# docs/reference/policy.md explains each key.

max_restarts: 2

rules:
  - name: script-failed
    when: {cause: [crash, hang]}
    action: fail_job

timeouts:
  join: 5m            # give up soon if some nodes never arrive, so that the others are freed
  stop_grace: 5s      # stop quickly, at the risk of cutting a save short
