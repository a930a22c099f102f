# kubernetes/base/alerts.yaml holds the same rules, since kustomize cannot wrap a plain file. Change both.
groups:
  - name: splitreel
    rules:
      - alert: SplitreelDown
        expr: up{job="splitreel"} == 0 or absent(up{job="splitreel"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer. The last line of its log says why it stopped.

      # A first download can take hours, so a worker that is loading holds this alert back, unless it keeps restarting.
      # A download that keeps stalling or failing restarts its worker.
      - alert: SplitreelNotReady
        expr: >-
          splitreel_ready == 0
          unless ignoring (state) (
          splitreel_workers{state="loading"} > 0
          unless ignoring (state) increase(splitreel_worker_restarts_total[4h]) >= 3)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: No worker has the model loaded, or the disk has no room.

      # Four hours are enough to download the largest model, 126 GB, at 75 Mbit/s.
      - alert: SplitreelLoadStuck
        expr: max_over_time(splitreel_workers{state="loading"}[5m]) > 0
        for: 4h
        labels: {severity: critical}
        annotations:
          summary: A worker has been loading for four hours. The server's log shows how far its download is.

      # A long queue that moves is not stuck, and nor is one that waits for the first worker to load.
      - alert: SplitreelQueueStuck
        expr: >-
          splitreel_oldest_queued_seconds > 900 and increase(splitreel_step_seconds_count[15m]) == 0
          unless (min_over_time(splitreel_ready[15m]) == 0
          and ignoring (state) max_over_time(splitreel_workers{state="loading"}[15m]) > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting, and no worker has finished a step in 15 minutes.

      - alert: SplitreelWorkerRestarting
        expr: increase(splitreel_worker_restarts_total[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying or hanging. The server's log has each cause.

      - alert: SplitreelFailuresRising
        expr: >-
          sum without (outcome, code) (increase(splitreel_jobs_finished_total{outcome="failed"}[1h])) >= 3
          > 0.1 * sum without (outcome, code) (increase(splitreel_jobs_finished_total{outcome!="cancelled"}[1h]))
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the last hour's jobs failed. The dashboard has their codes.

      # Both counters move only as a job completes, so their ratio does not depend on how busy the server is.
      - alert: SplitreelCacheStalling
        expr: >-
          increase(splitreel_expert_cache_stalled_seconds_total[1h])
          / sum without (stage) (increase(splitreel_stage_seconds_sum[1h])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs spend over a fifth of their time waiting for weights. Give them more GPU or host memory.

      - alert: SplitreelDiskNearlyFull
        expr: splitreel_data_free_bytes < 5 * 2^30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The data folder has under 5 GiB left. Grow its volume, delete jobs, or set a shorter --ttl.
