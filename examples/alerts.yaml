# Prometheus alert rules for the metrics that `resilient dashboard` serves at /metrics.
groups:
  - name: torchrun-resilient
    rules:
      - alert: JobFailed
        expr: resilient_phase{phase=~"failed|abandoned"} == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_id }} is {{ $labels.phase }}. See `resilient history --errors`."
      - alert: JobWaitsForANode
        expr: resilient_phase{phase="waiting"} == 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_id }} has an empty seat, and holds its other nodes idle."
      - alert: JobStalled
        expr: resilient_stalled == 1 and on (job_id) resilient_phase{phase="running"} == 1
        labels: {severity: page}
        annotations:
          summary: "No rank of {{ $labels.job_id }} makes progress. The stacks are in its log."
      - alert: StoreUnreachable
        expr: resilient_store_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "etcd does not answer. Training goes on, but no job can restart."
      - alert: RestartsAreFrequent
        expr: increase(resilient_restarts_total[1h]) > 3
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job_id }} has restarted more than 3 times in an hour."
      - alert: RankIsSlow
        expr: resilient_stragglers > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "A rank of {{ $labels.job_id }} holds the others up. `resilient status` names it."
      - alert: NoSpareLeft
        expr: resilient_spares == 0 and on (job_id) resilient_phase{phase="running"} == 1
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The next lost node will leave {{ $labels.job_id }} waiting."
      - alert: ProviderFails
        expr: resilient_provider_failing == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job_id }} cannot get new nodes. `resilient status` says why."
      - alert: SavesFail
        expr: increase(resilient_failed_saves_total[1h]) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.job_id }} cannot save its checkpoints. `resilient history` says why."
