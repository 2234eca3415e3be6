# Prometheus alert rules for the metrics that `resilient dashboard` serves at /metrics.
# docs/how-to/alerts.md says how to install them, and what each alert means.
groups:
  - name: torchrun-resilient
    rules:
      # A job has no metrics while the dashboard is down or cannot read etcd, so the job's alerts
      # would resolve although nothing was fixed. This series lists the alerts that were firing when
      # such an outage began. The last line of each job's rule uses it to keep that alert firing.
      - record: resilient:held_alert
        expr: |
          max without (alertstate, severity) (
            ALERTS{alertstate="firing", job_id!=""}
              and on (job, instance) (up == 0 or resilient_store_up == 0)
            or
            ALERTS{alertstate="firing", job_id!=""} and on () absent(resilient_store_up)
          )

      - alert: DashboardIsDown
        expr: |
          up == 0 and on (job, instance) present_over_time(resilient_store_up[1d])
          or on () absent(resilient_store_up)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "`resilient dashboard` does not answer, so no new trouble of a job is reported."
      - alert: StoreUnreachable
        expr: |
          resilient_store_up == 0
          or max without (alertname, alertstate, severity) (
            ALERTS{alertname="StoreUnreachable", alertstate="firing"} and on (job, instance) up == 0
          )
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "etcd does not answer. Training goes on, but no job can restart."

      - alert: JobFailed
        expr: |
          resilient_phase{phase=~"failed|abandoned"} == 1
          or max without (alertname) (resilient:held_alert{alertname="JobFailed"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_id }} is {{ $labels.phase }}. See `resilient history --errors`."
      - alert: JobWaitsForANode
        expr: |
          resilient_phase{phase="waiting"} == 1
          or max without (alertname) (resilient:held_alert{alertname="JobWaitsForANode"})
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_id }} has an empty seat, and holds its other nodes idle."
      - alert: JobIsStuckRestarting
        expr: |
          resilient_phase{phase="restarting"} == 1
          or max without (alertname) (resilient:held_alert{alertname="JobIsStuckRestarting"})
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_id }} cannot end its round. `resilient status` says what it waits for."
      - alert: JobStalled
        expr: |
          resilient_stalled == 1 and on (instance, job_id) resilient_phase{phase="running"} == 1
          or max without (alertname) (resilient:held_alert{alertname="JobStalled"})
        for: 4m
        labels: {severity: page}
        annotations:
          summary: "No rank of {{ $labels.job_id }} makes progress. The stacks are in its log."
      - alert: SavesFail
        expr: |
          increase(resilient_failed_saves_total[1h]) > 0
          or max without (alertname) (resilient:held_alert{alertname="SavesFail"})
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_id }} cannot save its checkpoints. `resilient history` says why."

      - alert: RestartsAreFrequent
        # increase() would fire too early: it extrapolates 3 restarts to slightly more than 3.
        expr: |
          resilient_restarts_total - min_over_time(resilient_restarts_total[1h]) > 3
          or max without (alertname) (resilient:held_alert{alertname="RestartsAreFrequent"})
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job_id }} has restarted more than 3 times in an hour."
      - alert: RankIsSlow
        expr: |
          resilient_stragglers > 0 and on (instance, job_id) resilient_phase{phase="running"} == 1
          or max without (alertname) (resilient:held_alert{alertname="RankIsSlow"})
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "A rank of {{ $labels.job_id }} holds the others up. `resilient status` names it."
      - alert: NoSpareLeft
        expr: |
          resilient_spares == 0 and on (instance, job_id) resilient_phase{phase="running"} == 1
          or max without (alertname) (resilient:held_alert{alertname="NoSpareLeft"})
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The next lost node will leave {{ $labels.job_id }} waiting."
      - alert: ProviderFails
        expr: |
          resilient_provider_failing == 1
            and on (instance, job_id) resilient_phase{phase=~"waiting|running|restarting"} == 1
          or max without (alertname) (resilient:held_alert{alertname="ProviderFails"})
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job_id }} cannot get new nodes. `resilient status` says why."
