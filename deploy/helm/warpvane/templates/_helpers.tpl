{{/* A release named warpvane gets the names that deploy/*.yaml and the docs use. */}}
{{- define "warpvane.name" -}}
{{- ternary .Release.Name (printf "%s-warpvane" .Release.Name) (contains "warpvane" .Release.Name) | trunc 46 | trimSuffix "-" -}}
{{- end -}}

{{- define "warpvane.labels" -}}
app.kubernetes.io/name: warpvane
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The templates below take a part: an entry of warpvane.parts, with its `name` and the chart's `root`. */}}
{{- define "warpvane.selector" -}}
app.kubernetes.io/name: warpvane
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .name }}
{{- end -}}

{{- define "warpvane.metadata" -}}
name: {{ include "warpvane.name" .root }}-{{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "warpvane.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .name }}
{{- if eq .name "migration" }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ .hookWeight | default 0 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- end -}}

{{- define "warpvane.settings" -}}
{{ .Values.settings }}
{{- if and .Values.actions.enabled (not .Values.collectorsOnly) }}

[[actions.clusters]]
name = {{ .Values.cluster | quote }}
in_cluster = true
{{- end }}
{{- end -}}

{{/* The names by which the dashboard is reached. */}}
{{- define "warpvane.hosts" -}}
{{- $service := printf "%s-dashboard" (include "warpvane.name" .) }}
{{- $qualified := printf "%s.%s" $service .Release.Namespace }}
{{- $hosts := list $service $qualified (printf "%s.svc" $qualified) (printf "%s.svc.cluster.local" $qualified) .Values.dashboard.ingress.host }}
{{- concat $hosts .Values.dashboard.allowedHosts | compact | join "," -}}
{{- end -}}

{{/* The part that serves the dashboard, if one does. */}}
{{- define "warpvane.dashboardPart" -}}
{{- if and .Values.dashboard.enabled (not .Values.collectorsOnly) }}{{ ternary "dashboard" "watch" (empty .Values.prometheus.url) }}{{ end -}}
{{- end -}}
