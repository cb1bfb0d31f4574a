{{- $name := include "milepost.name" . -}}
{{- $proxy := list . "proxy" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "milepost.labels" $proxy | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "milepost.selector" $proxy | nindent 6 }}
  template:
    metadata:
      labels: {{- include "milepost.labels" $proxy | nindent 8 }}
      annotations:
        # So that a change of the settings or of the keys replaces the pods.
        checksum/settings: {{ list (include "milepost.config" .) .Values.keys | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "milepost.podSecurity" 10001 | nindent 6 }}
      # The delay, the drain, and 40 s for the last saves and the exit.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.drainSeconds 40 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "milepost.selector" $proxy | nindent 14 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: milepost
          {{- $repository := required "Set image.repository to an image that you have built from the Dockerfile." .Values.image.repository }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/milepost/milepost.toml]
          envFrom:
            - secretRef: { name: {{ include "milepost.keysSecret" . }} }
          env:
            - { name: MILEPOST_DRAIN_DELAY, value: {{ int .Values.shutdown.delaySeconds | quote }} }
            - { name: MILEPOST_DRAIN_TIMEOUT, value: {{ int .Values.shutdown.drainSeconds | quote }} }
            {{- if .Values.redis.enabled }}
            {{- include "milepost.redisPassword" . | nindent 12 }}
            - { name: MILEPOST_REDIS, value: "redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379" }
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: http, containerPort: 8800 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: restarting Milepost would not bring a backend up.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 3
            timeoutSeconds: 3
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- include "milepost.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /etc/milepost, readOnly: true }
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, secret: { secretName: {{ $name }}-config } }
        - { name: state, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "milepost.labels" $proxy | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # Every replica is unready while no backend is up, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "milepost.selector" $proxy | nindent 6 }}
{{- end }}
