{{- if and .Values.prometheus.url (not .Values.database.existingSecret) (not .Values.watch.storage.existingClaim) }}
{{- with .Values.watch.storage }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "warpvane.metadata" (dict "root" $ "name" "watch") | nindent 2 }}
  # It holds the ledger, so neither an uninstall nor a move to Postgres deletes it.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ quote .size }}}}
{{- end }}
{{- end }}
