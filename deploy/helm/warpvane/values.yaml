# docs/deployment.md has worked examples, and docs/security.md the reason for each privilege.
# The chart makes no Secret: each value that ends in "Secret" names one of yours in the release's namespace.

# Required: this cluster's name in alerts and bills, which also names its topic.
cluster: ""

# For a further cluster: no migration, worker, notifier or dashboard.
collectorsOnly: false

image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # The chart's appVersion if empty. A digest wins over a tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The settings file, as TOML, for every pod; `--set-file settings=warpvane.toml` reads one. It goes into a
# ConfigMap, so name secrets only by their files. The values below win over it. A change restarts every pod.
settings: ""
logFormat: json

# With a url, one unprivileged pod watches every GPU that this Prometheus scrapes, and there is no Kafka. It takes
# `watch` below, the existingSecret of `notifier`, `watcher.enabled`, and of `dashboard` all but the pod's values.
prometheus:
  # As in http://prometheus-operated.monitoring:9090. `match`, `tenant` and the rest of [prometheus] go in `settings`.
  url: ""
  # With the key ca.crt. With none, public authorities are trusted.
  caSecret: ""
  # none      no Secret
  # basic     a Secret with the keys username and password
  # bearer    with the key token
  login: none
  existingSecret: ""

kafka:
  # Required without prometheus.url, as in kafka-1:9093,kafka-2:9093.
  bootstrapServers: ""
  tls: false
  # With the key ca.crt. With none, public authorities are trusted.
  caSecret: ""
  # none                                   no Secret
  # PLAIN, SCRAM-SHA-256, SCRAM-SHA-512    a Secret with the keys username and password
  # OAUTHBEARER                            with the key token
  # mTLS                                   with the keys tls.crt and tls.key
  login: none
  # For each part that has no kafkaSecret of its own.
  existingSecret: ""

database:
  # Its key holds postgresql://user:password@host/name. Required, except under collectorsOnly, and under
  # prometheus.url, which otherwise keeps SQLite in watch.storage.
  existingSecret: ""
  key: url
  # With the key ca.crt, as for a cloud's Postgres. It turns TLS on, with the server's certificate and name
  # checked, unless the URL has an sslmode of its own.
  caSecret: ""

# Actions, reclaim and repair need Kubernetes 1.30.
# Each part below also takes `env`, a map of names to text, and `podAnnotations`, `podLabels`, `nodeSelector`,
# `affinity`, `tolerations` and `priorityClassName`.

# The one pod of prometheus.url.
watch:
  # SQLite needs a disk, not NFS. The claim outlives the release.
  storage:
    size: 20Gi
    # The cluster's default if empty.
    className: ""
    existingClaim: ""
  # For up to 5,000 GPUs.
  resources:
    requests: {cpu: 250m, memory: 768Mi}
    limits: {memory: 2Gi}

collector:
  enabled: true
  # nvml   a privileged pod that reads the driver, the kernel log, Fabric Manager's log and kubelet
  # dcgm   an unprivileged pod that reads the node's dcgm-exporter, or AMD's device-metrics-exporter
  mode: nvml
  # dcgm: it must lead to the exporter of the pod's own node, as http://$(NODE_IP):9400/metrics does, or a Service
  # whose internalTrafficPolicy is Local.
  dcgmUrl: ""
  # nvml: "nvidia" under the GPU Operator, and wherever else that is not the nodes' default runtime.
  # Leave it empty in the Operator's NRI mode, where the pod asks for the driver with an annotation. Any pod in
  # a namespace that the Operator allows that for can ask for every GPU.
  runtimeClassName: ""
  # nvml: for nodes whose runtime injects no driver, the folder that has lib64/libnvidia-ml.so.1. See values-gke.yaml.
  driverDir: ""
  # nvml: folders on the node. Unsent events outlive the pod in stateDir. In dcgm mode they go with the pod.
  kubeletDir: /var/lib/kubelet
  stateDir: /var/lib/warpvane
  kafkaSecret: ""
  # It runs on the nodes that have any of these labels, unless you give a nodeSelector or an affinity.
  gpuNodes:
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
    - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
    - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
  # A node that was tainted for being sick is the one to watch.
  tolerations: [{operator: Exists}]
  maxUnavailable: 10%
  resources:
    requests: {cpu: 10m, memory: 128Mi}
    limits: {memory: 384Mi}

watcher:
  enabled: true
  kafkaSecret: ""
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}

# With a url, one pod sends inference servers' and jobs' own counters from that Prometheus, beside the collectors.
# It takes the caSecret, login and existingSecret of `prometheus`.
counters:
  url: ""
  kafkaSecret: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

# Runs on Postgres before each install and upgrade.
migration:
  enabled: true
  # The login of the tables' owner, if that is not the one in database.existingSecret. It has the same key.
  databaseSecret: ""
  # Postgres roles that may read the report_* views.
  readers: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

worker:
  # A cluster is read by one worker at a time, so any more than there are clusters stand by.
  replicas: 1
  kafkaSecret: ""
  # For up to 10,000 GPUs; docs/performance.md has larger fleets.
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 1Gi}

notifier:
  replicas: 1
  kafkaSecret: ""
  # The keys slack-webhook-url, webhook-url, webhook-secret and heartbeat-url set those settings. Every key is
  # also a file in /etc/warpvane/channels, for the channels in `settings`, such as a Slack bot's two tokens.
  existingSecret: ""
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}

dashboard:
  enabled: true
  replicas: 1
  # Required unless `settings` has web.proxy. The keys operator-token, viewer-token and pagerduty-secret set those
  # settings. Every key is also a file in /etc/warpvane/tokens, for the tokens and kubeconfigs in `settings`.
  existingSecret: ""
  # The names by which it is reached, besides localhost, its Service's and the Ingress's.
  allowedHosts: []
  ingress:
    # There is no Ingress while this is empty.
    host: ""
    className: ""
    tlsSecret: ""
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 384Mi}
    limits: {memory: 1Gi}

# Lets operators cancel, hold and reclaim this cluster's work from the dashboard. Under collectorsOnly it only
# makes the account, for a dashboard elsewhere. See docs/dashboard.md.
actions:
  enabled: false

# Evicts idle work for waiting work, in the namespaces that opt in. See docs/reclaim.md.
reclaim:
  enabled: false
  cordon: false
  everySeconds: 60
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}

# Drains broken nodes that opt in, has them repaired, and returns them. Its [repair] table goes in settings.
# See docs/repair.md.
repair:
  enabled: false
  everySeconds: 60
  # Where the CronJobs of repair.remedy_job and repair.diagnostic_job are. It may make Jobs there alone.
  jobsNamespace: ""
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}

# Scores nodes for kube-scheduler. It has neither TLS nor a login, so it needs networkPolicy.from.extender.
extender:
  enabled: false
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}

networkPolicy:
  enabled: true
  # Who may connect, as NetworkPolicy peers. kubelet's probes and `kubectl port-forward` need no entry.
  from:
    dashboard: []
    # The port `metrics` of every part but the dashboard and the extender, which have theirs on their one port.
    metrics: []
    extender: []
  # Where the parts that need each may connect, as egress rules. Add `to` to narrow them to addresses.
  to:
    dns: [{ports: [{port: 53, protocol: UDP}, {port: 53}]}]
    # With none, the ports in kafka.bootstrapServers.
    kafka: []
    # With none, the port in prometheus.url, and 9090, 8080, 8428 and 10902 for the pods behind a Service.
    prometheus: []
    database: [{ports: [{port: 5432}, {port: 6432}]}]
    kubernetes: [{ports: [{port: 443}, {port: 6443}, {port: 8443}]}]
    channels: [{ports: [{port: 443}, {port: 9093}]}]
    # With none, the port in collector.dcgmUrl, and 9400 and 5000 for the pods behind a Service.
    exporter: []
