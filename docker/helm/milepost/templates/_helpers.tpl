{{/* The start of every object's name. It leaves room for a suffix, and for a StatefulSet's revision. */}}
{{- define "milepost.name" -}}
{{- $name := ternary .Release.Name (printf "%s-milepost" .Release.Name) (contains "milepost" .Release.Name) -}}
{{- $name | trunc 44 | trimSuffix "-" -}}
{{- end -}}

{{/* These two take a list of the root and a component. */}}
{{- define "milepost.selector" -}}
app.kubernetes.io/name: milepost
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "milepost.labels" -}}
{{ include "milepost.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "milepost.keysSecret" -}}
{{- .Values.keys.existingSecret | default (printf "%s-keys" (include "milepost.name" .)) -}}
{{- end -}}

{{/* What Pod Security's `restricted` level asks of a pod, given its user's id, and of a container. */}}
{{- define "milepost.podSecurity" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  seccompProfile: { type: RuntimeDefault }
{{- end -}}

{{- define "milepost.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end -}}

{{- define "milepost.redisPassword" -}}
- name: REDIS_PASSWORD
  valueFrom:
    secretKeyRef: { name: {{ include "milepost.keysSecret" . }}, key: REDIS_PASSWORD }
{{- end -}}

{{/* A table's lines. `toToml` would write whole numbers as floats, and these JSON values are TOML too. */}}
{{- define "milepost.table" -}}
{{- range $key, $value := . }}
{{ toJson $key }} = {{ toJson $value }}
{{- end }}
{{- end -}}

{{/* Milepost's config file. */}}
{{- define "milepost.config" -}}
{{- $backends := .Values.backends -}}
{{- if .Values.engines.selector -}}
  {{- $host := printf "%s-engines.%s.svc" (include "milepost.name" .) .Release.Namespace -}}
  {{- $own := dict "url" (printf "dns+http://%s:%d" $host (int .Values.engines.port)) "name" "engines" -}}
  {{- $backends = prepend $backends (merge (deepCopy .Values.engines.settings) $own) -}}
{{- end -}}
{{- if not $backends -}}
  {{- fail "Set engines.selector to the labels of your engines' pods, or list backends." -}}
{{- end -}}
{{- range $key, $instead := dict "host" "service" "port" "service.port" "tls-cert" "an Ingress" "admin-key" "keys.admin" "api-key" "keys.api" "drain-delay" "shutdown.delaySeconds" "drain-timeout" "shutdown.drainSeconds" -}}
  {{- if hasKey $.Values.settings $key -}}
    {{- fail (printf "The chart decides settings.%s. Use %s instead." $key $instead) -}}
  {{- end -}}
{{- end -}}
{{- if and .Values.redis.enabled .Values.settings.redis -}}
  {{- fail "To use settings.redis, set redis.enabled to false." -}}
{{- end -}}
{{- $hasRedis := or .Values.redis.enabled .Values.settings.redis .Values.keys.existingSecret -}}
{{- if and (gt (int .Values.replicas) 1) (not $hasRedis) -}}
  {{- fail "Several replicas need a Redis. Set redis.enabled, or settings.redis." -}}
{{- end -}}
{{- include "milepost.table" .Values.settings }}
{{- range $backends }}

[[backend]]
{{- include "milepost.table" . }}
{{- end }}
{{ end -}}
