# Prometheus alerts for Milepost. The replicas of one deployment are one job, whose name has "milepost" in it.
groups:
  - name: milepost
    rules:
      - alert: MilepostAbsent
        expr: absent(up{job=~".*milepost.*"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No Milepost can be scraped.

      - alert: MilepostReplicaDown
        expr: up{job=~".*milepost.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      # A replica that has found no backend at all has no milepost_backend_up.
      - alert: MilepostNoBackend
        expr: count by (job, instance) (milepost_build_info) unless on (job, instance) (milepost_backend_up == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no backend that can serve."

      - alert: MilepostBackendDown
        expr: max by (job, backend) (milepost_backend_up) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No replica can use {{ $labels.backend }}. The dashboard says why."

      - alert: MilepostRequestsFailing
        expr: >-
          sum by (job) (rate(milepost_requests_total{status=~"5.."}[5m]))
          / sum by (job) (rate(milepost_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      # A single Milepost that has never had a Redis is left alone.
      - alert: MilepostRedisLost
        expr: >-
          (milepost_state_shared == 0 and max_over_time(milepost_state_shared[1d]) == 1)
          or (milepost_state_shared == 0 and on (job) count by (job) (milepost_state_shared) > 1)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs without Redis, so reuse falls and nothing is saved."

      - alert: MilepostRequestsWaiting
        expr: sum by (job, reason) (milepost_waiting_by_reason) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests have waited for {{ $labels.reason }} for 15 minutes on end. Add a backend."

      # Under 100 tokens a second, a few new conversations would decide the share.
      - alert: MilepostReuseFell
        expr: >-
          sum by (job) (rate(milepost_cached_tokens_total[30m]))
          / (sum by (job) (rate(milepost_prompt_tokens_total[30m])) > 100)
          < 0.5 * sum by (job) (rate(milepost_cached_tokens_total[1d]))
          / sum by (job) (rate(milepost_prompt_tokens_total[1d]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Reuse is under half of the last day's. The dashboard names the causes.

      - alert: MilepostFaults
        expr: sum by (job, phase) (increase(milepost_failures_total[15m])) > 2
        labels: { severity: warning }
        annotations:
          summary: "Milepost keeps failing in {{ $labels.phase }}, which costs reuse. Its log says where."
