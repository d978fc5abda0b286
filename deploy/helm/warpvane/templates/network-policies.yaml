{{- if .Values.networkPolicy.enabled }}
{{- $from := .Values.networkPolicy.from }}
{{- $to := deepCopy .Values.networkPolicy.to }}
{{- if not $to.kafka }}
{{- $ports := list }}
{{- range splitList "," .Values.kafka.bootstrapServers }}
{{- $ports = append $ports (dict "port" (trim . | regexFind ":[0-9]+$" | trimPrefix ":" | default "9092" | atoi)) }}
{{- end }}
{{- $_ := set $to "kafka" (list (dict "ports" (uniq $ports))) }}
{{- end }}
{{- if not $to.prometheus }}
{{- $url := .Values.prometheus.url | default .Values.counters.url }}
{{- $named := regexFind "^https?://[^/]*" $url | regexFind ":[0-9]+$" | trimPrefix ":" | default (ternary "443" "80" (hasPrefix "https" $url)) }}
{{- $ports := list }}
{{- /* A policy sees the pod's port, not its Service's. These are Prometheus's, Mimir's, VictoriaMetrics's and Thanos's. */}}
{{- range list (atoi $named) 9090 8080 8428 10902 }}
{{- $ports = append $ports (dict "port" .) }}
{{- end }}
{{- $_ := set $to "prometheus" (list (dict "ports" (uniq $ports))) }}
{{- end }}
{{- range $name, $part := include "warpvane.parts" . | fromYaml }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warpvane.metadata" (dict "root" $ "name" $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warpvane.selector" (dict "root" $ "name" $name) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- $ingress := list }}
  {{- range $peers, $port := dict "dashboard" $part.alsoServes (ternary $name "metrics" (hasKey $part "serves")) $part.port }}
  {{- /* A rule with no peers would let everyone in. */}}
  {{- with and $port (index $from $peers) }}
  {{- $ingress = append $ingress (dict "from" . "ports" (list (dict "port" $port))) }}
  {{- end }}
  {{- end }}
  {{- with $ingress }}
  ingress: {{ toJson . }}
  {{- end }}
  egress:
    {{- range prepend $part.uses "dns" }}
    # {{ . }}
    {{- range index $to . }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
