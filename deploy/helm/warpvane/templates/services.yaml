{{- $parts := include "warpvane.parts" . | fromYaml }}
{{- range $name, $part := $parts }}
{{- if $part.serves }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warpvane.metadata" (dict "root" $ "name" $name) | nindent 2 }}
spec:
  selector:
    {{- include "warpvane.selector" (dict "root" $ "name" $name) | nindent 4 }}
  ports: [{name: http, port: {{ $part.port }}, targetPort: http}]
{{- end }}
{{- end }}
{{- if and $parts.dashboard .Values.dashboard.ingress.host }}
{{- with .Values.dashboard.ingress }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "warpvane.metadata" (dict "root" $ "name" "dashboard") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  # With no Secret, the controller's own certificate serves.
  tls: [{hosts: [{{ quote .host }}]{{ with .tlsSecret }}, secretName: {{ quote . }}{{ end }}}]
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ include "warpvane.name" $ }}-dashboard, port: {name: http}}}
{{- end }}
{{- end }}
