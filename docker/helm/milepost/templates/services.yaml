apiVersion: v1
kind: Service
metadata:
  name: {{ include "milepost.name" . }}
  labels: {{- include "milepost.labels" (list . "proxy") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "milepost.selector" (list . "proxy") | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
{{- if .Values.engines.selector }}
---
# Headless, so that its name gives each ready pod's address, and Milepost chooses among them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "milepost.name" . }}-engines
  labels: {{- include "milepost.labels" (list . "engines") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- toYaml .Values.engines.selector | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.engines.port }} }
{{- end }}
