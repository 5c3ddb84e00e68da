# Each alert compares one quantity with a threshold. Every restart brings new ports, so `instance` is aggregated away.
groups:
  - name: dit-suite
    rules:
      - alert: DitStalled
        expr: max by (stage, folder) (dit_seconds_since_progress) > 900
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stage }} of {{ $labels.folder }} has made no progress for 15 minutes."

      - alert: DitRankDown
        expr: min by (instance) (up{job="dit-suite"}) < 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The rank at {{ $labels.instance }} died without withdrawing, and no restart has replaced it."

      - alert: DitGone
        expr: >-
          (time() - max by (folder) (max_over_time(timestamp(dit_seconds_left)[1d:15s])))
          * (min by (folder) (last_over_time(dit_seconds_left[1d])) > bool 600) > 7200
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.folder }} is unfinished and has not run for two hours. It has failed, or is queued."

      - alert: DitNonFiniteLoss
        expr: sum by (folder) (increase(dit_skipped_steps_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.folder }} has skipped steps whose loss or gradient was not finite."

      - alert: DitStaleCheckpoint
        expr: max by (folder) (dit_checkpoint_age_seconds / (dit_checkpoint_interval_seconds + 300)) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.folder }} has missed two checkpoints."

      - alert: DitSlowRank
        expr: >-
          avg by (folder, rank) (avg_over_time(dit_forward_seconds[10m]))
          / on (folder) group_left quantile by (folder) (0.25, avg_over_time(dit_forward_seconds[10m])) > 1.3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.folder }} computes more slowly than the others."

      - alert: DitWaitingForData
        expr: max by (folder, rank) (dit_data_wait_share) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.folder }} waits for its data."
