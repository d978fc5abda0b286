{{- include "warpvane.check" . }}
{{- range $name, $part := include "warpvane.parts" . | fromYaml }}
{{- $part = merge (dict "name" $name) $part }}
{{- $_ := set $part "root" $ }}
{{- $own := index $.Values $name }}
---
{{- if eq $name "migration" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* After its settings and its NetworkPolicy. */}}
  {{- include "warpvane.metadata" (dict "root" $ "name" $name "hookWeight" 1) | nindent 2 }}
spec:
  backoffLimit: 2
{{- else }}
apiVersion: apps/v1
kind: {{ ternary "DaemonSet" "Deployment" (eq $name "collector") }}
metadata:
  {{- include "warpvane.metadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "warpvane.selector" $part | nindent 6 }}
  {{- if eq $name "collector" }}
  # With no surge, since two collectors can't share a spool.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: {{ $own.maxUnavailable }}, maxSurge: 0}}
  {{- else }}
  replicas: {{ ternary $own.replicas 1 (hasKey $own "replicas") }}
  # What nobody connects to can pause, and then two versions never work at once.
  strategy: {type: {{ ternary "RollingUpdate" "Recreate" (hasKey $part "serves") }}}
  {{- end }}
{{- end }}
  template:
    {{- include "warpvane.pod" $part | nindent 4 }}
{{- end }}
