# Alerts on Warpvane's own health, for Prometheus's rule_files. See docs/metrics.md.
# They take the name of each of Warpvane's scrape jobs to begin with "warpvane".
# In each runbook_url, replace http://127.0.0.1:8470 with the address at which people open the dashboard.
groups:
  - name: warpvane-services
    rules:
      - alert: WarpvaneTargetDown
        expr: up{job=~"warpvane.*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.instance }} can't be scraped."
          runbook_url: http://127.0.0.1:8470/docs/operations#health-and-metrics
      - alert: WarpvaneNotReady
        expr: warpvane_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.instance }} can't do its work; its /readyz says why."
          runbook_url: http://127.0.0.1:8470/docs/operations#health-and-metrics

  - name: warpvane-detection
    rules:
      - alert: WarpvaneNoWorker
        expr: absent(warpvane_worker_reloads_total)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No `warpvane process` answers, so nothing is being judged.
          runbook_url: http://127.0.0.1:8470/docs/detectors#worker_behind
      - alert: WarpvaneWorkerBehind
        expr: max by (cluster) (warpvane_worker_lag_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The worker is {{ $value | humanizeDuration }} behind on {{ $labels.cluster }}."
          runbook_url: http://127.0.0.1:8470/docs/detectors#worker_behind
      # A healthy cluster speaks at least every five minutes.
      - alert: WarpvaneClusterQuiet
        expr: >-
          min by (cluster) (warpvane_cluster_data_age_seconds) > 420
          unless max by (cluster) (warpvane_worker_lag_records) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Nothing has come from {{ $labels.cluster }}, so its GPUs are unwatched."
          runbook_url: http://127.0.0.1:8470/docs/detectors#cluster_quiet
      # One lost GPU or node is an incident of Warpvane's own, and none at all is a quiet cluster.
      - alert: WarpvaneGpusUnwatched
        expr: max by (cluster) (1 - (warpvane_gpus_reporting > 0) / warpvane_gpus_expected) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the GPUs of {{ $labels.cluster }} send no samples."
          runbook_url: http://127.0.0.1:8470/docs/detectors#node_silent
      - alert: WarpvaneCommitsFailing
        expr: increase(warpvane_worker_reloads_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The worker on {{ $labels.instance }} keeps failing to commit; its log says why."
          runbook_url: http://127.0.0.1:8470/docs/detectors#evaluation_failing
      # Repeats are part of delivering at least once, and a draining spool is late.
      - alert: WarpvaneRecordsDropped
        expr: >-
          sum by (cluster, reason) (
            rate(warpvane_worker_dropped_total{reason!~"repeated|too late.*|overtaken.*"}[10m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Records of {{ $labels.cluster }} are being dropped: {{ $labels.reason }}."
          runbook_url: http://127.0.0.1:8470/docs/operations#what-is-guaranteed
      - alert: WarpvaneUseStale
        expr: max by (cluster) (warpvane_cluster_stale) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} has no present use, so whatever scales on that stands still."
          runbook_url: http://127.0.0.1:8470/docs/detectors#cluster_quiet

  - name: warpvane-alerting
    rules:
      # It is also absent while notify can't reach the database.
      - alert: WarpvaneNoNotifier
        expr: absent(warpvane_outbox_age_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No `warpvane notify` is at work, so no alert is being sent.
          runbook_url: http://127.0.0.1:8470/docs/alerts#watching-the-watcher
      - alert: WarpvaneOutboxStuck
        expr: max(warpvane_outbox_age_seconds) > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "An incident has waited {{ $value | humanizeDuration }} to be routed."
          runbook_url: http://127.0.0.1:8470/docs/alerts#delivery
      - alert: WarpvaneChannelFailing
        expr: max by (channel) (warpvane_notify_failing == 1 and warpvane_notify_waiting > 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Alerts aren't reaching channel {{ $labels.channel }}; try `warpvane notify --test`."
          runbook_url: http://127.0.0.1:8470/docs/detectors#channel_failing
      - alert: WarpvaneMessagesRefused
        expr: sum by (channel) (increase(warpvane_notify_refused_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Channel {{ $labels.channel }} has refused a message for good."
          runbook_url: http://127.0.0.1:8470/docs/alerts#delivery

  - name: warpvane-collectors
    rules:
      - alert: WarpvaneSpoolShedding
        expr: increase(warpvane_spool_shed_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The spool on {{ $labels.instance }} is full, and has dropped events."
          runbook_url: http://127.0.0.1:8470/docs/collectors#problems
      # A lost or hung GPU or driver is an incident. These are what keeps one from being seen.
      - alert: WarpvaneCollectorBlind
        expr: warpvane_node_problems{kind=~"kernel_log_unreadable|bindings_unreadable|spool_unwritable"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The collector on {{ $labels.instance }} reports {{ $labels.kind }}."
          runbook_url: http://127.0.0.1:8470/docs/collectors#problems
