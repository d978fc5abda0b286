# Scales the Deployment platform/chat-assistant so that its GPUs are 70% utilised. See docs/metrics.md.
# Change the names, `cluster` and `serverAddress`. A server that batches can read 100% with room to spare; for one of
# those, use warpvane_workload_sm_activity_ratio with a threshold from your own load test.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-assistant
  namespace: platform
spec:
  scaleTargetRef:
    name: chat-assistant
  # With no replica there is no GPU use, so nothing here could bring the first one back.
  minReplicaCount: 1
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Readings are a minute or two old, and a new replica must first load its model.
        scaleUp:
          policies:
            - {type: Percent, value: 50, periodSeconds: 180}
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # The units' worth of work that it does: those that it holds, times their mean utilisation. Units with no
        # reading are thereby taken to be like the rest. `max` counts a pool once, however many servers are scraped.
        query: |
          sum(max by (pool) (warpvane_workload_units{cluster="demo-kubernetes", namespace="platform", workload="chat-assistant"}))
          *
          sum(warpvane_workload_units * warpvane_workload_utilization_ratio{cluster="demo-kubernetes", namespace="platform", workload="chat-assistant"})
          /
          sum(warpvane_workload_units and warpvane_workload_utilization_ratio{cluster="demo-kubernetes", namespace="platform", workload="chat-assistant"})
        # For each replica: 0.7 times the GPUs or slices that one asks for.
        threshold: "0.7"
        # Old data has no series. By default KEDA would take that for 0, and scale down.
        ignoreNullValues: "false"
