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
  {{- /* A rule with no peers would let everyone in. */}}
  {{- with and $part.port (index $from (ternary $name "metrics" (hasKey $part "serves"))) }}
  ingress: [{from: {{ toJson . }}, ports: [{port: {{ $part.port }}}]}]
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
