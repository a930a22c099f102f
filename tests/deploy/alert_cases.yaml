# For `promtool test rules`. A sample a minute. Each case lists all that fires, so no alert fires for another's cause.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a server that stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x10 0x20}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - {labels: '{alertname="SplitreelDown"}', value: 1}

  - name: a server that has no pod
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="SplitreelDown"}', value: 1}

  - name: a load of ten minutes, with a job waiting
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_ready{job="splitreel"}', values: 0x10 1x20}
      - {series: 'splitreel_oldest_queued_seconds{job="splitreel"}', values: 0+60x10 0x20}
      - {series: 'splitreel_step_seconds_count{job="splitreel"}', values: 0x10 5+5x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: a download of three hours, with one restart and a job waiting, whose first step takes ten minutes
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x300}
      - {series: 'splitreel_ready{job="splitreel"}', values: 0x180 1x120}
      - {series: 'splitreel_workers{job="splitreel", state="loading"}', values: 1x59 0 1x119 0x120}
      - {series: 'splitreel_worker_restarts_total{job="splitreel"}', values: 0x59 1x240}
      - {series: 'splitreel_oldest_queued_seconds{job="splitreel"}', values: 0+60x300}
      - {series: 'splitreel_step_seconds_count{job="splitreel"}', values: 0x190 1+1x110}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[5h])', eval_time: 300m, exp_samples: []}

  - name: a load that never ends
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x300}
      - {series: 'splitreel_ready{job="splitreel"}', values: 0x300}
      - {series: 'splitreel_workers{job="splitreel", state="loading"}', values: 1x100 0 1x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 235m, exp_samples: []}
      - expr: *firing
        eval_time: 245m
        exp_samples:
          - {labels: '{alertname="SplitreelLoadStuck"}', value: 1}

  - name: a download that fails every half hour
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_ready{job="splitreel"}', values: 0x120}
      - {series: 'splitreel_workers{job="splitreel", state="loading"}', values: 1x120}
      - {series: 'splitreel_worker_restarts_total{job="splitreel"}', values: 0x30 1x30 2x30 3x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 115m
        exp_samples:
          - {labels: '{alertname="SplitreelNotReady"}', value: 1}

  - name: no worker is ready, and none is loading
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_ready{job="splitreel"}', values: 0x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="SplitreelNotReady"}', value: 1}

  - name: a long queue that moves for an hour, then stops
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_oldest_queued_seconds{job="splitreel"}', values: 0+60x120}
      - {series: 'splitreel_step_seconds_count{job="splitreel"}', values: 0+1x60 60x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - expr: *firing
        eval_time: 82m
        exp_samples:
          - {labels: '{alertname="SplitreelQueueStuck"}', value: 1}

  - name: an idle server
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_workers{job="splitreel", state="idle"}', values: 1x120}
      - {series: 'splitreel_oldest_queued_seconds{job="splitreel"}', values: 0x120}
      - {series: 'splitreel_step_seconds_count{job="splitreel"}', values: 50x120}
      - {series: 'splitreel_expert_cache_stalled_seconds_total{job="splitreel"}', values: 9x120}
      - {series: 'splitreel_stage_seconds_sum{job="splitreel", stage="denoise"}', values: 10x120}
    promql_expr_test:
      - {expr: *firing, eval_time: 120m, exp_samples: []}

  - name: two restarts, a third, then none
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_worker_restarts_total{job="splitreel"}', values: 0x10 1x10 2x10 3x90}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="SplitreelWorkerRestarting"}', value: 1}
      - {expr: *firing, eval_time: 110m, exp_samples: []}

  - name: failures on a busy server, few and then many
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_jobs_finished_total{job="splitreel", outcome="completed"}', values: 0+10x120}
      - {series: 'splitreel_jobs_finished_total{job="splitreel", outcome="failed", code="nan"}', values: 0+0.1x60 10+4x60}
      - {series: 'splitreel_jobs_finished_total{job="splitreel", outcome="cancelled", code="cancelled"}', values: 0x120}
    promql_expr_test:
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="SplitreelFailuresRising"}', value: 1}

  - name: one failure among cancels, on a quiet server
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_jobs_finished_total{job="splitreel", outcome="completed"}', values: 0x120}
      - {series: 'splitreel_jobs_finished_total{job="splitreel", outcome="failed", code="nan"}', values: 0x10 1x110}
      - {series: 'splitreel_jobs_finished_total{job="splitreel", outcome="cancelled", code="cancelled"}', values: 0+1x120}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}

  - name: stalls of a tenth, then of a half
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_expert_cache_stalled_seconds_total{job="splitreel"}', values: 0+6x60 390+30x60}
      - {series: 'splitreel_stage_seconds_sum{job="splitreel", stage="denoise"}', values: 0+50x120}
      - {series: 'splitreel_stage_seconds_sum{job="splitreel", stage="decode"}', values: 0+10x120}
    promql_expr_test:
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - expr: *firing
        eval_time: 100m
        exp_samples:
          - {labels: '{alertname="SplitreelCacheStalling"}', value: 1}

  - name: a disk that fills
    interval: 1m
    input_series:
      - {series: 'up{job="splitreel"}', values: 1x120}
      - {series: 'splitreel_ready{job="splitreel"}', values: 1x41 0x30}
      - {series: 'splitreel_data_free_bytes{job="splitreel"}', values: 50e9x10 4e9x30 1e9x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="SplitreelDiskNearlyFull"}', value: 1}
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="SplitreelDiskNearlyFull"}', value: 1}
          - {labels: '{alertname="SplitreelNotReady"}', value: 1}
