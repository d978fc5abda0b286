{{/* What values.schema.json can't put in plain words. All mistakes are named at once. */}}
{{- define "warpvane.check" -}}
{{- $parts := include "warpvane.parts" . | fromYaml }}
{{- $dashboard := include "warpvane.dashboardPart" . }}
{{- $mistakes := list }}
{{- with .Values }}
{{- $policies := .networkPolicy }}
{{- $rules := dict
  "set cluster to this cluster's name, as in prod"
    (not .cluster)
  "set image.repository to where you pushed the image that the Dockerfile builds"
    (not .image.repository)
  "set prometheus.url for one pod, or else kafka.bootstrapServers, as in kafka-1:9093,kafka-2:9093"
    (not (or .prometheus.url .kafka.bootstrapServers))
  "prometheus.url runs one pod, which can't go with kafka.bootstrapServers, collectorsOnly, actions, reclaim, repair or the extender"
    (and .prometheus.url (or .kafka.bootstrapServers .collectorsOnly .actions.enabled .reclaim.enabled .repair.enabled .extender.enabled))
  "prometheus.url must be like http://prometheus.monitoring:9090, with any login in prometheus.existingSecret"
    (not (regexMatch "^(https?://[^@?#\\s]+)?$" .prometheus.url))
  "counters.url must be like http://prometheus.monitoring:9090, with any login in prometheus.existingSecret"
    (not (regexMatch "^(https?://[^@?#\\s]+)?$" .counters.url))
  "counters.url goes with Kafka; with prometheus.url, the one pod reads the counters itself"
    (and .counters.url .prometheus.url)
  "prometheus.login and prometheus.existingSecret need each other"
    (eq (eq .prometheus.login "none") (not (empty .prometheus.existingSecret)))
  "kafka.caSecret and kafka.login=mTLS need kafka.tls=true"
    (and (not .kafka.tls) (or .kafka.caSecret (eq .kafka.login "mTLS")))
  "collector.mode=dcgm needs collector.dcgmUrl, which must lead to the exporter of the pod's own node"
    (and $parts.collector (eq .collector.mode "dcgm") (not .collector.dcgmUrl))
  "collector.dcgmUrl needs collector.mode=dcgm"
    (and .collector.dcgmUrl (ne .collector.mode "dcgm"))
  "set dashboard.existingSecret to a Secret with the key operator-token, or put web.proxy in settings"
    (and $dashboard (not .dashboard.existingSecret) (not (contains "web.proxy" .settings)))
  "dashboard.ingress needs networkPolicy.from.dashboard, or its controller can't connect"
    (and $dashboard .dashboard.ingress.host $policies.enabled (not $policies.from.dashboard))
  "reclaim.cordon needs reclaim.enabled"
    (and .reclaim.cordon (not .reclaim.enabled))
  "repair.jobsNamespace can't be Warpvane's own, where a Job could read every part's secrets"
    (eq .repair.jobsNamespace $.Release.Namespace)
  "the extender has no login, so it needs networkPolicy.enabled and the scheduler in networkPolicy.from.extender"
    (and $parts.extender (not (and $policies.enabled $policies.from.extender))) }}
{{- range $name, $part := $parts }}
{{- $own := index $.Values $name }}
{{- if and (has "database" $part.uses) (not $.Values.database.existingSecret) }}
{{- $_ := set $rules "set database.existingSecret to a Secret that holds Postgres's URL" true }}
{{- end }}
{{- if has "kafka" $part.uses }}
{{- $secret := or $own.kafkaSecret $.Values.kafka.existingSecret }}
{{- if eq $.Values.kafka.login "none" }}
{{- if $secret }}{{ $_ := set $rules "a Secret for Kafka needs kafka.login, to say what is in it" true }}{{ end }}
{{- else if not $secret }}
{{- $_ := set $rules (printf "kafka.login needs kafka.existingSecret or %s.kafkaSecret" $name) true }}
{{- end }}
{{- end }}
{{- end }}
{{- range $mistake, $isMade := $rules }}
{{- if $isMade }}{{ $mistakes = append $mistakes $mistake }}{{ end }}
{{- end }}
{{- end }}
{{- with $mistakes }}
{{- fail (printf "\n- %s" (join "\n- " .)) }}
{{- end }}
{{- end -}}
