{{- if .Values.redis.enabled -}}
{{- $name := printf "%s-redis" (include "milepost.name" .) -}}
{{- $redis := list . "redis" -}}
{{- $persistence := .Values.redis.persistence -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "milepost.labels" $redis | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- include "milepost.selector" $redis | nindent 6 }}
  template:
    metadata:
      # With no version, so that an upgrade of Milepost leaves Redis running.
      labels: {{- include "milepost.selector" $redis | nindent 8 }}
    spec:
      {{- include "milepost.podSecurity" 999 | nindent 6 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          args: [redis-server, --requirepass, $(REDIS_PASSWORD), --dir, /data, --save, "", --appendonly, {{ ternary "yes" "no" $persistence.enabled | quote }}]
          env: {{- include "milepost.redisPassword" . | nindent 12 }}
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
            periodSeconds: 3
          livenessProbe:
            tcpSocket: { port: redis }
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          {{- include "milepost.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: data, mountPath: /data }
  {{- if not $persistence.enabled }}
      volumes:
        - { name: data, emptyDir: {} }
  {{- else }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ $persistence.size | quote }} } }
        {{- with $persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "milepost.labels" $redis | nindent 4 }}
spec:
  selector: {{- include "milepost.selector" $redis | nindent 4 }}
  ports:
    - { name: redis, port: 6379, targetPort: redis }
{{- if .Values.redis.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "milepost.labels" $redis | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "milepost.selector" $redis | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "milepost.selector" (list . "proxy") | nindent 14 }}
      ports:
        - { port: redis }
{{- end }}
{{- end }}
