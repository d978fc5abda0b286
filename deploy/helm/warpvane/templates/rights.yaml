{{- /* The files in rights/ are links to deploy/*.yaml, so each rule is written once. Only names change here. */}}
{{- $prefix := printf "%s-" (include "warpvane.name" .) }}
{{- $namespace := .Release.Namespace }}
{{- $wanted := dict
  "collect" (dig "collector" "account" "" (include "warpvane.parts" . | fromYaml))
  "collect-cluster" .Values.watcher.enabled
  "reclaim" .Values.reclaim.enabled
  "cordon" .Values.reclaim.cordon
  "repair" .Values.repair.enabled
  "repair-jobs" .Values.repair.enabled
  "actions" .Values.actions.enabled
  "rerun" .Values.actions.enabled }}
{{- range list "rbac" "reclaim" "reclaim-cordon" "repair" "actions" }}
{{- $text := $.Files.Get (printf "rights/%s.yaml" .) }}
{{- if not (contains "kind: ClusterRole" $text) }}
{{- fail (printf "rights/%s.yaml must be a link to deploy/%s.yaml, or a copy of it" . .) }}
{{- end }}
{{- $text = $text
  | replace "warpvane-" $prefix
  | replace "namespace: warpvane}" (printf "namespace: %q}" $namespace)
  | replace "serviceaccount:warpvane:" (printf "serviceaccount:%s:" $namespace)
  | replace "namespace != 'warpvane'" (printf "namespace != '%s'" $namespace) }}
{{- range regexSplit "\\n---\\r?\\n" $text -1 }}
{{- $object := fromYaml . }}
{{- if get $wanted (trimPrefix $prefix $object.metadata.name) }}
{{- $_ := set $object.metadata "labels" (include "warpvane.labels" $ | fromYaml) }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
{{- with and .Values.repair.enabled .Values.repair.jobsNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $prefix }}repair-jobs
  namespace: {{ quote . }}
  labels:
    {{- include "warpvane.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $prefix }}repair-jobs}
subjects: [{kind: ServiceAccount, name: {{ $prefix }}repair, namespace: {{ quote $namespace }}}]
{{- end }}
