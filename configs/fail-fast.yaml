# yaml-language-server: $schema=policy.schema.json
#
# Development and CI: a mistake in the script ends the job at once, with its traceback.
# Only trouble with the machines is retried.

max_restarts: 2

rules:
  - name: script-failed
    when: {cause: [crash, hang]}
    action: fail_job

timeouts:
  join: 5m            # do not sit on half an allocation
  stop_grace: 5s
