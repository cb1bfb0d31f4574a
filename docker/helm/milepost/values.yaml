image:
  # No image is published. Build the Dockerfile, push it, and name it here.
  repository: ""
  tag: "" # the chart's appVersion if empty
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2

# The engines' pods in this namespace. The chart makes a headless Service of them, and each ready pod is a backend.
engines:
  selector: {}
  port: 8000
  # Further keys of their [[backend]] table, such as `key` or `kv-events: false`.
  settings: {}

# Other backends, each a [[backend]] table, such as {url: "dns+http://vllm.models.svc:8000"}.
backends: []

# Any setting of `milepost serve`, under its name in the config file, such as `admission-wait: 60`.
settings: {}

keys:
  # A Secret of your own, whose entries become Milepost's variables. It needs MILEPOST_ADMIN_KEY, MILEPOST_API_KEY
  # or MILEPOST_USER, and REDIS_PASSWORD or else MILEPOST_REDIS. The PodMonitor needs MILEPOST_METRICS_KEY too.
  # Use one wherever `helm template` renders the chart, as under Argo CD, since the keys below would be made anew
  # each time.
  existingSecret: ""
  # Each is made at random if empty, and then kept across upgrades.
  admin: ""
  api: ""

shutdown:
  delaySeconds: 10 # for which a replica goes on serving, unready, after SIGTERM
  drainSeconds: 300 # for which replies may then go on

redis:
  # With false, give MILEPOST_REDIS in keys.existingSecret, or `redis` in settings.
  enabled: true
  image: redis:8-alpine
  # Keys that were made through the admin API, and the usage, must outlive a restart of every pod at once.
  persistence:
    enabled: true
    size: 1Gi
    storageClass: ""
  # Lets only Milepost's pods reach it.
  networkPolicy: true
  resources:
    requests: { cpu: 50m, memory: 128Mi }

service:
  type: ClusterIP
  port: 8800
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These need the Prometheus Operator.
monitoring:
  podMonitor: false
  rules: false
  labels: {} # by which your Prometheus selects them

resources:
  requests: { cpu: 500m, memory: 512Mi }
env: [] # such as OTEL_TRACES_SAMPLER
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
