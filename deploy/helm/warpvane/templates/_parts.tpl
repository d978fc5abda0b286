{{/*
Every part that is on, as YAML. `uses` is all that it may reach, and decides its secrets and its NetworkPolicy.
Only a part with an `account` gets a Kubernetes token.
*/}}
{{- define "warpvane.parts" -}}
{{- $name := include "warpvane.name" . }}
{{- with .Values }}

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

{{- if not .collectorsOnly }}
{{- if .migration.enabled }}
migration:
  args: [migrate{{ range .migration.readers }}, {{ printf "--reader=%s" . | quote }}{{ end }}]
  uses: [database]
{{- end }}

worker:
  args: [process]
  port: 9471
  uses: [kafka, database]

notifier:
  args: [notify]
  port: 9471
  uses: [kafka, database, channels]
  secretFolder: channels
  secretKeys:
    slack-webhook-url: WARPVANE_NOTIFY_SLACK_WEBHOOK_URL
    webhook-url: WARPVANE_NOTIFY_WEBHOOK_URL
    webhook-secret: WARPVANE_NOTIFY_WEBHOOK_SECRET
    heartbeat-url: WARPVANE_NOTIFY_HEARTBEAT_URL

{{- if .dashboard.enabled }}
{{- $service := printf "%s-dashboard" $name }}
{{- $qualified := printf "%s.%s" $service $.Release.Namespace }}
{{- $hosts := list $service $qualified (printf "%s.svc" $qualified) (printf "%s.svc.cluster.local" $qualified) .dashboard.ingress.host }}
dashboard:
  args: [serve]
  port: 8470
  serves: true
  # Other clusters' kubeconfigs can turn actions on too.
  uses: [database{{ if or .actions.enabled (contains "actions.clusters" .settings) }}, kubernetes{{ end }}]
  secretFolder: tokens
  secretKeys:
    operator-token: WARPVANE_WEB_OPERATOR_TOKEN
    viewer-token: WARPVANE_WEB_VIEWER_TOKEN
  {{- if .actions.enabled }}
  account: {{ $name }}-actions
  {{- end }}
  env:
    WARPVANE_WEB_HOST: {value: 0.0.0.0}
    WARPVANE_WEB_PORT: {value: "8470"}
    WARPVANE_WEB_ALLOWED_HOSTS: {value: {{ concat $hosts .dashboard.allowedHosts | compact | join "," | quote }}}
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
