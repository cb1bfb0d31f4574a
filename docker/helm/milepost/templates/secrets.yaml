# The config file is a Secret, since it may hold users' and backends' keys.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "milepost.name" . }}-config
  labels: {{- include "milepost.labels" (list . "proxy") | nindent 4 }}
data:
  milepost.toml: {{ include "milepost.config" . | b64enc }}
{{- if not .Values.keys.existingSecret }}
{{- $name := include "milepost.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "milepost.labels" (list . "proxy") | nindent 4 }}
data:
  {{- range $variable, $given := dict "MILEPOST_ADMIN_KEY" .Values.keys.admin "MILEPOST_API_KEY" .Values.keys.api "MILEPOST_METRICS_KEY" "" "REDIS_PASSWORD" "" }}
  {{ $variable }}: {{ $given | b64enc | default (get $kept $variable) | default (randAlphaNum 32 | b64enc) | quote }}
  {{- end }}
{{- end }}
