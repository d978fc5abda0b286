{{- $parts := include "warpvane.parts" . | fromYaml }}
{{- $dashboard := include "warpvane.dashboardPart" . }}
{{- range $name, $part := $parts }}
{{- if or $part.serves $part.alsoServes }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warpvane.metadata" (dict "root" $ "name" (ternary "dashboard" $name (eq $name $dashboard))) | nindent 2 }}
spec:
  selector:
    {{- include "warpvane.selector" (dict "root" $ "name" $name) | nindent 4 }}
  ports: [{name: http, port: {{ $part.alsoServes | default $part.port }}, targetPort: http}]
{{- end }}
{{- end }}
{{- if and $dashboard .Values.dashboard.ingress.host }}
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
