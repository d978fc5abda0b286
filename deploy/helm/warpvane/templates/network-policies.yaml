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
{{- /* A policy sees the pod's port, not its Service's, so the usual ones are open beside the URL's. They are
Prometheus's, Mimir's, VictoriaMetrics's and Thanos's, and NVIDIA's and AMD's exporter's. */}}
{{- $usual := dict "prometheus" (list 9090 8080 8428 10902) "exporter" (list 9400 5000) }}
{{- range $peer, $url := dict "prometheus" (.Values.prometheus.url | default .Values.counters.url) "exporter" .Values.collector.dcgmUrl }}
{{- if not (index $to $peer) }}
{{- $named := regexFind "^https?://[^/]*" $url | regexFind ":[0-9]+$" | trimPrefix ":" | default (ternary "443" "80" (hasPrefix "https" $url)) }}
{{- $ports := list }}
{{- range prepend (index $usual $peer) (atoi $named) }}
{{- $ports = append $ports (dict "port" .) }}
{{- end }}
{{- $_ := set $to $peer (list (dict "ports" (uniq $ports))) }}
{{- end }}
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
