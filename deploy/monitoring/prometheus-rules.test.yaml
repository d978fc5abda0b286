# promtool test rules prometheus-rules.test.yaml
# Each case has the look-alikes that must stay quiet beside the trouble, and lists all that fires.
rule_files: [prometheus-rules.yaml]
evaluation_interval: 1m
tests:
  - name: with nothing scraped, the worker and the notifier are missed
    interval: 1m
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="WarpvaneNoWorker"}', value: 1}
          - {labels: '{alertname="WarpvaneNoNotifier"}', value: 1}

  - name: services
    interval: 1m
    input_series:
      - &worker {series: 'warpvane_worker_reloads_total{instance="w0"}', values: 0x20 1x20}
      - &notifier {series: warpvane_outbox_age_seconds, values: 0x40}
      - {series: 'up{job="warpvane-serve", instance="dead"}', values: 1 0x39}
      - {series: 'up{job="warpvane-collect", instance="rebooted"}', values: 1x10 0x7 1x20}
      - {series: 'up{job="other", instance="not-ours"}', values: 0x40}
      - {series: 'warpvane_ready{instance="cut-off"}', values: 0x40}
      - {series: 'warpvane_ready{instance="well"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="WarpvaneTargetDown", job="warpvane-serve", instance="dead"}', value: 1}
          - {labels: '{alertname="WarpvaneNotReady", instance="cut-off"}', value: 1}

  - name: a backlog is the worker's fault, and silence is the cluster's
    interval: 1m
    input_series:
      - *worker
      - *notifier
      - {series: 'warpvane_worker_lag_records{cluster="busy"}', values: 9000x40}
      - {series: 'warpvane_worker_lag_seconds{cluster="busy"}', values: 0+60x40}
      - {series: 'warpvane_cluster_data_age_seconds{cluster="busy"}', values: 0+60x40}
      - {series: 'warpvane_worker_lag_records{cluster="gone"}', values: 0x40}
      - {series: 'warpvane_worker_lag_seconds{cluster="gone"}', values: 0x40}
      - {series: 'warpvane_cluster_data_age_seconds{cluster="gone"}', values: 0+60x40}
      - {series: 'warpvane_gpus_expected{cluster="gone"}', values: 100x40}
      - {series: 'warpvane_gpus_reporting{cluster="gone"}', values: 0x40}
      - {series: 'warpvane_cluster_data_age_seconds{cluster="scaled-to-zero"}', values: 290x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WarpvaneWorkerBehind", cluster="busy"}', value: 1}
          - {labels: '{alertname="WarpvaneClusterQuiet", cluster="gone"}', value: 1}
    alert_rule_test:
      - eval_time: 20m
        alertname: WarpvaneWorkerBehind
        exp_alerts:
          - exp_labels: {cluster: busy, severity: critical}
            exp_annotations:
              summary: The worker is 20m 0s behind on busy.
              runbook_url: http://127.0.0.1:8470/docs/detectors#worker_behind

  - name: gaps in what is judged
    interval: 1m
    input_series:
      - *worker
      - *notifier
      - {series: 'warpvane_gpus_expected{cluster="half"}', values: 100x40}
      - {series: 'warpvane_gpus_reporting{cluster="half"}', values: 50x40}
      - {series: 'warpvane_gpus_expected{cluster="one-node"}', values: 100x40}
      - {series: 'warpvane_gpus_reporting{cluster="one-node"}', values: 92x40}
      - {series: 'warpvane_worker_reloads_total{instance="w1"}', values: 0+1x40}
      - {series: 'warpvane_worker_dropped_total{cluster="a", reason="undecodable"}', values: 0+5x40}
      - {series: 'warpvane_worker_dropped_total{cluster="b", reason="undecodable"}', values: 0x5 1x35}
      - {series: 'warpvane_worker_dropped_total{cluster="a", reason="repeated"}', values: 0+5x40}
      - {series: 'warpvane_worker_dropped_total{cluster="a", reason="too late to judge"}', values: 0+5x40}
      - {series: 'warpvane_cluster_stale{cluster="a"}', values: 0x40}
      - {series: 'warpvane_cluster_stale{cluster="b"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="WarpvaneGpusUnwatched", cluster="half"}', value: 1}
          - {labels: '{alertname="WarpvaneCommitsFailing", instance="w1"}', value: 1}
          - {labels: '{alertname="WarpvaneRecordsDropped", cluster="a", reason="undecodable"}', value: 1}
          - {labels: '{alertname="WarpvaneUseStale", cluster="b"}', value: 1}

  - name: alerts that don't get out
    interval: 1m
    input_series:
      - *worker
      - {series: warpvane_outbox_age_seconds, values: 0+60x40}
      - {series: 'warpvane_notify_failing{channel="down"}', values: 1x40}
      - {series: 'warpvane_notify_waiting{channel="down"}', values: 3x40}
      - {series: 'warpvane_notify_failing{channel="refusing"}', values: 1x40}
      - {series: 'warpvane_notify_waiting{channel="refusing"}', values: 0x40}
      - {series: 'warpvane_notify_refused_total{channel="refusing"}', values: 0x5 1x35}
      - {series: 'warpvane_notify_refused_total{channel="refused-long-ago"}', values: 4x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WarpvaneOutboxStuck"}', value: 1}
          - {labels: '{alertname="WarpvaneChannelFailing", channel="down"}', value: 1}
          - {labels: '{alertname="WarpvaneMessagesRefused", channel="refusing"}', value: 1}

  - name: collectors
    interval: 1m
    input_series:
      - *worker
      - *notifier
      - {series: 'warpvane_spool_shed_total{instance="full"}', values: 0x30 500x10}
      - {series: 'warpvane_spool_shed_total{instance="once-full"}', values: 500x40}
      - {series: 'warpvane_node_problems{instance="n1", kind="kernel_log_unreadable"}', values: 1x40}
      - {series: 'warpvane_node_problems{instance="n2", kind="gpu_lost"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="WarpvaneSpoolShedding", instance="full"}', value: 1}
          - {labels: '{alertname="WarpvaneCollectorBlind", instance="n1", kind="kernel_log_unreadable"}', value: 1}
