{{/*
Every part that is on, as YAML. `uses` is all that it may reach, and decides its secrets and its NetworkPolicy.
Only a part with an `account` gets a Kubernetes token. `secretsOf` names the values whose existingSecret it gets.
*/}}
{{- define "warpvane.parts" -}}
{{- $name := include "warpvane.name" . }}
{{- with .Values }}

{{- if and .migration.enabled (not .collectorsOnly) (or .database.existingSecret (not .prometheus.url)) }}
migration:
  args: [migrate{{ range .migration.readers }}, {{ printf "--reader=%s" . | quote }}{{ end }}]
  uses: [database]
{{- end }}

{{- if .prometheus.url }}
watch:
  {{- include "warpvane.watch" $ | nindent 2 }}
{{- else }}

{{- if .collector.enabled }}
collector:
  args: [collect]
  port: 9471
  {{- if eq .collector.mode "nvml" }}
  uses: [kafka, kubernetes]
  account: {{ $name }}-collect
  privileged: true
  {{- else }}
  uses: [kafka, exporter]
  {{- end }}
  {{- include "warpvane.collector" .collector | nindent 2 }}
{{- end }}

{{- if .watcher.enabled }}
watcher:
  args: [collect-cluster]
  port: 9471
  uses: [kafka, kubernetes]
  account: {{ $name }}-collect-cluster
{{- end }}

{{- if .counters.url }}
counters:
  args: [collect, --counters-only, {{ printf "--prometheus=%s" .counters.url | quote }}]
  port: 9471
  uses: [kafka, prometheus]
  env:
    WARPVANE_COLLECT_STATE_DIR: {value: /var/lib/warpvane}
  volumes:
    state: {at: /var/lib/warpvane, writable: true, source: {emptyDir: {}}}
{{- end }}

{{- if not .collectorsOnly }}
worker:
  args: [process]
  port: 9471
  uses: [kafka, database]

notifier:
  args: [notify]
  port: 9471
  uses: [kafka, database, channels]
  secretsOf: [notifier]

{{- if .dashboard.enabled }}
dashboard:
  args: [serve]
  port: 8470
  serves: true
  # Other clusters' kubeconfigs can turn actions on too.
  uses: [database{{ if or .actions.enabled (contains "actions.clusters" .settings) }}, kubernetes{{ end }}]
  secretsOf: [dashboard]
  {{- if .actions.enabled }}
  account: {{ $name }}-actions
  {{- end }}
  env:
    WARPVANE_WEB_HOST: {value: 0.0.0.0}
    WARPVANE_WEB_PORT: {value: "8470"}
    WARPVANE_WEB_ALLOWED_HOSTS: {value: {{ include "warpvane.hosts" $ | quote }}}
    {{- if .actions.enabled }}
    WARPVANE_ACTIONS_ENABLED: {value: "true"}
    {{- end }}
{{- end }}
{{- end }}

{{- if .reclaim.enabled }}
reclaim:
  args: [reclaim, --apply, --every={{ .reclaim.everySeconds }}, --cluster={{ .cluster }}]
  port: 9471
  uses: [database, kubernetes]
  account: {{ $name }}-reclaim
  env:
    WARPVANE_RECLAIM_ACCOUNT: {value: "system:serviceaccount:{{ $.Release.Namespace }}:{{ $name }}-reclaim"}
    WARPVANE_RECLAIM_CORDON: {value: "{{ .reclaim.cordon }}"}
{{- end }}

{{- if .repair.enabled }}
repair:
  args: [repair, --apply, --every={{ .repair.everySeconds }}, --cluster={{ .cluster }}]
  port: 9471
  uses: [database, kubernetes]
  account: {{ $name }}-repair
  env:
    WARPVANE_REPAIR_ACCOUNT: {value: "system:serviceaccount:{{ $.Release.Namespace }}:{{ $name }}-repair"}
    WARPVANE_REPAIR_STATE_DIR: {value: /var/lib/warpvane}
  volumes:
    state: {at: /var/lib/warpvane, writable: true, source: {emptyDir: {}}}
{{- end }}

{{- if .extender.enabled }}
extender:
  args: [extender, --cluster={{ .cluster }}]
  port: 9480
  serves: true
  uses: [database]
  env:
    WARPVANE_EXTENDER_LISTEN: {value: "0.0.0.0:9480"}
{{- end }}

{{- end }}
{{- end }}
{{- end -}}

{{/* The one pod. Its settings are variables, not flags, so that `kubectl exec` finds them for `doctor` and `status`. */}}
{{- define "warpvane.watch" -}}
{{- $name := include "warpvane.name" . }}
{{- with .Values -}}
# With a port, a dashboard that can't start is an error.
args: [watch, {{ ternary "--port=8470" "--no-dashboard" .dashboard.enabled }}{{ if .watcher.enabled }}, --kubernetes{{ end }}]
port: 9471
alsoServes: {{ ternary 8470 0 .dashboard.enabled }}
uses:
  - prometheus
  - channels
  {{- if .database.existingSecret }}
  - database
  {{- end }}
  {{- if or .watcher.enabled (contains "actions.clusters" .settings) }}
  - kubernetes
  {{- end }}
secretsOf: [notifier{{ if .dashboard.enabled }}, dashboard{{ end }}]
{{- if .watcher.enabled }}
account: {{ $name }}-collect-cluster
{{- end }}
# It answers no probe while it migrates its database.
startS: 1800
env:
  WARPVANE_PROMETHEUS_URL: {value: {{ quote .prometheus.url }}}
  {{- if not .database.existingSecret }}
  WARPVANE_DATABASE_URL: {value: "sqlite:////var/lib/warpvane/warpvane.db"}
  {{- end }}
  {{- if .dashboard.enabled }}
  WARPVANE_WEB_HOST: {value: 0.0.0.0}
  # With no Ingress, alerts link to the first of these, which `kubectl port-forward` opens.
  WARPVANE_WEB_ALLOWED_HOSTS: {value: {{ include "warpvane.hosts" $ | printf "localhost,%s" | quote }}}
  {{- end }}
{{- if not .database.existingSecret }}
volumes:
  data:
    at: /var/lib/warpvane
    writable: true
    source: {persistentVolumeClaim: {claimName: {{ .watch.storage.existingClaim | default (printf "%s-watch" $name) | quote }}}}
{{- end }}
{{- end }}
{{- end -}}

{{/* What the collector has of its node. */}}
{{- define "warpvane.collector" -}}
env:
  NODE_IP: {valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  WARPVANE_COLLECT_NODE: {valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  WARPVANE_COLLECT_STATE_DIR: {value: /var/lib/warpvane}
{{- if eq .mode "dcgm" }}
  WARPVANE_COLLECT_DCGM_URL: {value: {{ .dcgmUrl | quote }}}
volumes:
  state: {at: /var/lib/warpvane, writable: true, source: {emptyDir: {}}}
{{- else }}
  WARPVANE_COLLECT_SYS_DIR: {value: /host/sys}
  # The node's own, and the one in the GPU Operator's driver container. The root of the host's first process
  # shows that container's files as they come and go, which a volume would hold on to.
  WARPVANE_COLLECT_FABRIC_MANAGER_LOGS: {value: "/proc/1/root/var/log/fabricmanager.log,/proc/1/root/run/nvidia/driver/var/log/fabricmanager.log"}
  {{- if .driverDir }}
  LD_LIBRARY_PATH: {value: /usr/local/nvidia/lib64}
  {{- else }}
  # These ask NVIDIA's runtime for every GPU without taking any from the scheduler.
  NVIDIA_VISIBLE_DEVICES: {value: all}
  NVIDIA_DRIVER_CAPABILITIES: {value: utility}
  NVIDIA_MIG_MONITOR_DEVICES: {value: all}
  {{- end }}
volumes:
  state: {at: /var/lib/warpvane, writable: true, source: {hostPath: {path: {{ .stateDir | quote }}, type: DirectoryOrCreate}}}
  # The folder, since a restarted kubelet makes a new socket.
  kubelet: {at: /var/lib/kubelet/pod-resources, source: {hostPath: {path: {{ printf "%s/pod-resources" .kubeletDir | quote }}, type: Directory}}}
  sys: {at: /host/sys, source: {hostPath: {path: /sys, type: Directory}}}
  {{- with .driverDir }}
  driver: {at: /usr/local/nvidia, source: {hostPath: {path: {{ quote . }}, type: Directory}}}
  # On a new node the GPUs' devices appear after the pod has started.
  dev: {at: /dev, writable: true, source: {hostPath: {path: /dev, type: Directory}}}
  {{- end }}
{{- if not (or .driverDir .runtimeClassName) }}
# The GPU Operator's NRI mode has no RuntimeClass, and gives the driver to the container that this names.
annotations:
  nvidia.cdi.k8s.io/container.collector: management.nvidia.com/gpu=all
{{- end }}
{{- end }}
{{- end -}}
