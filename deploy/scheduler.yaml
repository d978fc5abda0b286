# An example for kube-scheduler's --config, with `warpvane extender` running beside it. See docs/reclaim.md.
# A managed cluster's scheduler can't be configured. There, run a second one and name it in the pods' schedulerName.
# With the chart's extender, urlPrefix is http://warpvane-extender.warpvane:9480/extender. A scheduler on the host's
# network needs the Service's IP there.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
profiles:
  - schedulerName: default-scheduler
extenders:
  - urlPrefix: http://127.0.0.1:9480/extender
    # It only scores. With no filter, it can't leave a pod unscheduled.
    prioritizeVerb: prioritize
    # Each of its 10 points then counts 100, and the scheduler's own plugins give up to 100 times their weight.
    weight: 10
    ignorable: true
    # What a hung extender adds to the scheduling of each GPU pod.
    httpTimeout: 1s
    # Nodes are sent by name, not whole.
    nodeCacheCapable: true
    # It is asked only about pods that want one of these. Add your MIG profiles.
    managedResources:
      - name: nvidia.com/gpu
      - name: nvidia.com/gpu.shared
