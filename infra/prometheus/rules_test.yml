# promtool test rules rules_test.yml. In each case, run `bad` has the fault and run `good` does not.
rule_files: [rules.yml]

tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'dit_seconds_since_progress{stage="train", folder="bad", rank="0"}', values: 0+60x20}
      - {series: 'dit_seconds_since_progress{stage="train", folder="good", rank="0"}', values: 1+0x20}
    alert_rule_test:
      - {alertname: DitStalled, eval_time: 14m}
      - alertname: DitStalled
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, stage: train, folder: bad}
            exp_annotations: {summary: train of bad has made no progress for 15 minutes.}

  - name: down, but not during a requeue
    interval: 1m
    input_series:
      - {series: 'up{job="dit-suite", instance="bad:1"}', values: 1 0+0x20}
      - {series: 'up{job="dit-suite", instance="good:1"}', values: 1 0 0 0 stale}
    alert_rule_test:
      - alertname: DitRankDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "bad:1"}
            exp_annotations: {summary: "The rank at bad:1 died without withdrawing, and no restart has replaced it."}

  - name: gone, but not finished or restarted
    interval: 1m
    input_series:
      - {series: 'dit_seconds_left{folder="bad"}', values: 9000-60x10 stale}
      - {series: 'dit_seconds_left{folder="finished"}', values: 630-60x10 stale}
      - {series: 'dit_seconds_left{folder="good", instance="a"}', values: 90000-60x10 stale}
      - {series: 'dit_seconds_left{folder="good", instance="b"}', values: _x60 80000-60x100}
    alert_rule_test:
      - {alertname: DitGone, eval_time: 2h}
      - alertname: DitGone
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: warning, folder: bad}
            exp_annotations: {summary: "bad is unfinished and has not run for two hours. It has failed, or is queued."}

  - name: a non-finite step, which clears later
    interval: 1m
    input_series:
      - {series: 'dit_skipped_steps_total{folder="bad"}', values: 0+0x4 1+0x30}
      - {series: 'dit_skipped_steps_total{folder="good"}', values: 0+0x35}
    alert_rule_test:
      - alertname: DitNonFiniteLoss
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, folder: bad}
            exp_annotations: {summary: bad has skipped steps whose loss or gradient was not finite.}
      - {alertname: DitNonFiniteLoss, eval_time: 25m}

  - name: a stale checkpoint, judged by each run's own interval
    interval: 1m
    input_series:
      - {series: 'dit_checkpoint_age_seconds{folder="bad"}', values: 0+60x60}
      - {series: 'dit_checkpoint_interval_seconds{folder="bad"}', values: 600+0x60}
      - {series: 'dit_checkpoint_age_seconds{folder="good"}', values: 0+60x60}
      - {series: 'dit_checkpoint_interval_seconds{folder="good"}', values: 3600+0x60}
    alert_rule_test:
      - {alertname: DitStaleCheckpoint, eval_time: 25m}
      - alertname: DitStaleCheckpoint
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, folder: bad}
            exp_annotations: {summary: bad has missed two checkpoints.}

  - name: a slow rank, judged within its own run
    interval: 1m
    input_series:
      - {series: 'dit_forward_seconds{folder="bad", rank="0"}', values: 0.02+0x30}
      - {series: 'dit_forward_seconds{folder="bad", rank="1"}', values: 0.04+0x30}
      - {series: 'dit_forward_seconds{folder="good", rank="0"}', values: 0.10+0x30}
      - {series: 'dit_forward_seconds{folder="good", rank="1"}', values: 0.11+0x30}
    alert_rule_test:
      - alertname: DitSlowRank
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, folder: bad, rank: "1"}
            exp_annotations: {summary: Rank 1 of bad computes more slowly than the others.}

  - name: waiting for data, but not just while staging
    interval: 1m
    input_series:
      - {series: 'dit_data_wait_share{folder="bad", rank="0"}', values: 0.5+0x40}
      - {series: 'dit_data_wait_share{folder="good", rank="0"}', values: 0.5+0x10 0+0x30}
    alert_rule_test:
      - alertname: DitWaitingForData
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, folder: bad, rank: "0"}
            exp_annotations: {summary: Rank 0 of bad waits for its data.}
