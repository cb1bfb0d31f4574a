{{- $proxy := list . "proxy" -}}
{{- $labels := merge (include "milepost.labels" $proxy | fromYaml) .Values.monitoring.labels -}}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "milepost.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "milepost.selector" $proxy | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      # Without a key the metrics leave out each user's usage.
      authorization:
        credentials: { name: {{ include "milepost.keysSecret" . }}, key: MILEPOST_METRICS_KEY }
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "milepost.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
