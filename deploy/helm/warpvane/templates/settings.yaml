{{- /* A hook runs before the release's own objects are made or changed, so it has a copy. */}}
{{- range prepend (keys (pick (include "warpvane.parts" . | fromYaml) "migration")) "settings" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warpvane.metadata" (dict "root" $ "name" .) | nindent 2 }}
data:
  warpvane.toml: {{ include "warpvane.settings" $ | toJson }}
{{- end }}
