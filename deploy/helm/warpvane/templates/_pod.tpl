{{/* The variables and volumes that follow from what a part uses, in the shape of warpvane.parts. */}}
{{- define "warpvane.connections" -}}
{{- $values := .root.Values }}
{{- $own := index $values .name }}
{{- $kafka := ternary $values.kafka dict (has "kafka" .uses) }}
{{- $login := $kafka.login | default "none" }}
{{- $loginSecret := $own.kafkaSecret | default $kafka.existingSecret }}
{{- $databaseCa := and (has "database" .uses) $values.database.caSecret }}
{{- $prometheus := ternary $values.prometheus dict (has "prometheus" .uses) }}
{{- $secrets := dict }}
{{- range .secretsOf }}
{{- if (index $values .).existingSecret }}
{{- $_ := set $secrets (ternary "channels" "tokens" (eq . "notifier")) (index $values .).existingSecret }}
{{- end }}
{{- end }}
env:
  WARPVANE_CONFIG: {value: /etc/warpvane/settings/warpvane.toml}
  WARPVANE_SERVICE_LOG_FORMAT: {value: {{ $values.logFormat }}}
  WARPVANE_COLLECT_CLUSTER: {value: {{ $values.cluster | quote }}}
  {{- if and (has "channels" .uses) $values.dashboard.enabled (regexMatch "^[^*]+$" $values.dashboard.ingress.host) }}
  WARPVANE_WEB_URL: {value: {{ printf "https://%s" $values.dashboard.ingress.host | quote }}}
  {{- end }}
  {{- if and .port (not .serves) }}
  WARPVANE_SERVICE_LISTEN: {value: "0.0.0.0:{{ .port }}"}
  {{- end }}

  {{- if has "database" .uses }}
  WARPVANE_DATABASE_AUTO_MIGRATE: {value: "false"}
  WARPVANE_DATABASE_URL:
    valueFrom:
      secretKeyRef:
        name: {{ $own.databaseSecret | default $values.database.existingSecret | quote }}
        key: {{ $values.database.key | quote }}
  {{- end }}
  {{- if $databaseCa }}
  PGSSLMODE: {value: verify-full}
  PGSSLROOTCERT: {value: /etc/warpvane/database-ca/ca.crt}
  {{- end }}

  {{- with $kafka }}
  WARPVANE_KAFKA_BOOTSTRAP_SERVERS: {value: {{ .bootstrapServers | quote }}}
  WARPVANE_KAFKA_TLS: {value: "{{ .tls }}"}
  {{- end }}
  {{- if $kafka.caSecret }}
  WARPVANE_KAFKA_CA_FILE: {value: /etc/warpvane/kafka-ca/ca.crt}
  {{- end }}
  {{- if eq $login "mTLS" }}
  WARPVANE_KAFKA_CERT_FILE: {value: /etc/warpvane/kafka-login/tls.crt}
  WARPVANE_KAFKA_KEY_FILE: {value: /etc/warpvane/kafka-login/tls.key}
  {{- else if eq $login "OAUTHBEARER" }}
  WARPVANE_KAFKA_SASL_MECHANISM: {value: OAUTHBEARER}
  WARPVANE_KAFKA_TOKEN_FILE: {value: /etc/warpvane/kafka-login/token}
  {{- else if ne $login "none" }}
  WARPVANE_KAFKA_SASL_MECHANISM: {value: {{ $login }}}
  WARPVANE_KAFKA_USERNAME: {valueFrom: {secretKeyRef: {name: {{ quote $loginSecret }}, key: username}}}
  WARPVANE_KAFKA_PASSWORD_FILE: {value: /etc/warpvane/kafka-login/password}
  {{- end }}

  {{- if $prometheus.caSecret }}
  WARPVANE_PROMETHEUS_CA_FILE: {value: /etc/warpvane/prometheus-ca/ca.crt}
  {{- end }}
  {{- if eq ($prometheus.login | default "none") "basic" }}
  WARPVANE_PROMETHEUS_USER: {valueFrom: {secretKeyRef: {name: {{ quote $prometheus.existingSecret }}, key: username}}}
  WARPVANE_PROMETHEUS_PASSWORD_FILE: {value: /etc/warpvane/prometheus-login/password}
  {{- else if eq ($prometheus.login | default "none") "bearer" }}
  WARPVANE_PROMETHEUS_TOKEN_FILE: {value: /etc/warpvane/prometheus-login/token}
  {{- end }}

  {{- range $folder, $secret := $secrets }}
  {{- range $key, $variable := index (include "warpvane.secretKeys" $ | fromYaml) $folder }}
  {{ $variable }}: {valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ $key }}, optional: true}}}
  {{- end }}
  {{- end }}
volumes:
  tmp: {at: /tmp, writable: true, source: {emptyDir: {}}}
  settings:
    at: /etc/warpvane/settings
    source: {configMap: {name: {{ include "warpvane.name" .root }}-{{ ternary "migration" "settings" (eq .name "migration") }}}}
  {{- range $volume, $secret := dict "kafka-ca" $kafka.caSecret "database-ca" $databaseCa "prometheus-ca" $prometheus.caSecret }}
  {{- with $secret }}
  # That key alone, as such a Secret may also hold the authority's own.
  {{ $volume }}: {at: /etc/warpvane/{{ $volume }}, source: {secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}}
  {{- end }}
  {{- end }}
  {{- with $prometheus.existingSecret }}
  prometheus-login: {at: /etc/warpvane/prometheus-login, source: {secret: {secretName: {{ quote . }}, defaultMode: 0440}}}
  {{- end }}
  {{- if ne $login "none" }}
  kafka-login: {at: /etc/warpvane/kafka-login, source: {secret: {secretName: {{ quote $loginSecret }}, defaultMode: 0440}}}
  {{- end }}
  {{- range $folder, $secret := $secrets }}
  {{ $folder }}: {at: /etc/warpvane/{{ $folder }}, source: {secret: {secretName: {{ quote $secret }}, defaultMode: 0440}}}
  {{- end }}
{{- end -}}

{{/* By the folder in which each Secret is mounted, the keys that also set a variable. */}}
{{- define "warpvane.secretKeys" -}}
channels:
  slack-webhook-url: WARPVANE_NOTIFY_SLACK_WEBHOOK_URL
  webhook-url: WARPVANE_NOTIFY_WEBHOOK_URL
  webhook-secret: WARPVANE_NOTIFY_WEBHOOK_SECRET
  heartbeat-url: WARPVANE_NOTIFY_HEARTBEAT_URL
tokens:
  operator-token: WARPVANE_WEB_OPERATOR_TOKEN
  viewer-token: WARPVANE_WEB_VIEWER_TOKEN
  pagerduty-secret: WARPVANE_WEB_PAGERDUTY_SECRET
{{- end -}}

{{- define "warpvane.pod" -}}
{{- $image := .root.Values.image }}
{{- $own := index .root.Values .name }}
{{- $all := include "warpvane.connections" . | fromYaml }}
{{- $env := merge (.env | default dict) $all.env }}
{{- range $name, $value := $own.env }}
{{- $_ := set $env $name (dict "value" $value) }}
{{- end }}
{{- $volumes := merge (.volumes | default dict) $all.volumes }}
{{- $port := ternary "http" "metrics" (.serves | default false) -}}
metadata:
  labels:
    {{- merge (include "warpvane.selector" . | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/settings" (include "warpvane.settings" .root | sha256sum)) ($own.podAnnotations | default dict) (.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with .account }}
  serviceAccountName: {{ . }}
  {{- end }}
  automountServiceAccountToken: {{ not (empty .account) }}
  # A Service's variables would begin with WARPVANE_, as settings do.
  enableServiceLinks: false
  # A worker first saves its snapshots, and reclaim finishes its pass.
  terminationGracePeriodSeconds: 120
  {{- if not .port }}
  restartPolicy: Never
  {{- end }}
  {{- range $key, $value := pick $own "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  {{- if and $own.gpuNodes (not $own.nodeSelector) (not $own.affinity) }}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          {{- range $own.gpuNodes }}
          - matchExpressions: [{{ toJson . }}]
          {{- end }}
  {{- end }}
  {{- with $image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- if .privileged }}
  hostPID: true
  {{- with $own.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  securityContext: {runAsUser: 0, runAsGroup: 0}
  {{- else }}
  securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
  {{- end }}
  containers:
    - name: {{ .name }}
      {{- if $image.digest }}
      image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
      {{- else }}
      image: {{ printf "%s:%s" $image.repository ($image.tag | default .root.Chart.AppVersion) | quote }}
      {{- end }}
      imagePullPolicy: {{ $image.pullPolicy }}
      args: {{ toJson .args }}
      # In the order of their names, so NODE_IP comes before the URL that refers to it.
      env:
        {{- range $name, $source := $env }}
        - {{ merge (dict "name" $name) $source | toJson }}
        {{- end }}
      {{- if .privileged }}
      securityContext: {privileged: true, readOnlyRootFilesystem: true}
      {{- else }}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      {{- end }}
      resources: {{ toJson $own.resources }}
      # `kubectl describe` then shows the line that names the cause.
      terminationMessagePolicy: FallbackToLogsOnError
      {{- if .port }}
      ports: [{name: {{ $port }}, containerPort: {{ .port }}}{{ with .alsoServes }}, {name: http, containerPort: {{ . }}}{{ end }}]
      startupProbe: {httpGet: {path: /healthz, port: {{ $port }}}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: {{ div (.startS | default 180) 2 }}}
      livenessProbe: {httpGet: {path: /healthz, port: {{ $port }}}, periodSeconds: 30, timeoutSeconds: 10}
      readinessProbe: {httpGet: {path: /readyz, port: {{ $port }}}, periodSeconds: 10, timeoutSeconds: 10}
      {{- end }}
      volumeMounts:
        {{- range $name, $volume := $volumes }}
        - {name: {{ $name }}, mountPath: {{ $volume.at }}, readOnly: {{ not $volume.writable }}}
        {{- end }}
  volumes:
    {{- range $name, $volume := $volumes }}
    - {{ merge (dict "name" $name) $volume.source | toJson }}
    {{- end }}
{{- end -}}
