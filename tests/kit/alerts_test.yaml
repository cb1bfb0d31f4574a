# For `promtool test rules`. Each alert has a case that fires, and one close to it that does not.
rule_files: [../../docker/helm/milepost/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: one replica goes, and then the other
    interval: 1m
    input_series:
      - { series: 'up{job="llm/milepost", instance="a"}', values: 1x9 0x20 }
      - { series: 'up{job="llm/milepost", instance="b"}', values: 1x19 0x10 }
      - { series: 'up{job="node", instance="c"}', values: 0x15 1x14 }
    alert_rule_test:
      - { eval_time: 13m, alertname: MilepostReplicaDown }
      - eval_time: 16m
        alertname: MilepostReplicaDown
        exp_alerts:
          - exp_labels: { severity: warning, job: llm/milepost, instance: a }
            exp_annotations: { summary: a cannot be scraped. }
      - { eval_time: 19m, alertname: MilepostAbsent }
      - eval_time: 23m
        alertname: MilepostAbsent
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No Milepost can be scraped. }

  - name: a has one of two backends, b has lost both, and c has found none
    interval: 1m
    input_series:
      - { series: 'milepost_build_info{job="m", instance="a"}', values: 1x10 }
      - { series: 'milepost_build_info{job="m", instance="b"}', values: 1x10 }
      - { series: 'milepost_build_info{job="m", instance="c"}', values: 1x10 }
      - { series: 'milepost_backend_up{job="m", instance="a", backend="x"}', values: 1x10 }
      - { series: 'milepost_backend_up{job="m", instance="a", backend="y"}', values: 0x10 }
      - { series: 'milepost_backend_up{job="m", instance="b", backend="x"}', values: 0x10 }
      - { series: 'milepost_backend_up{job="m", instance="b", backend="y"}', values: 0x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: MilepostNoBackend }
      - eval_time: 6m
        alertname: MilepostNoBackend
        exp_alerts:
          - exp_labels: { severity: critical, job: m, instance: b }
            exp_annotations: { summary: b has no backend that can serve. }
          - exp_labels: { severity: critical, job: m, instance: c }
            exp_annotations: { summary: c has no backend that can serve. }
      - eval_time: 6m
        alertname: MilepostBackendDown
        exp_alerts:
          - exp_labels: { severity: warning, job: m, backend: "y" }
            exp_annotations: { summary: No replica can use y. The dashboard says why. }

  - name: the server's errors count, and the clients' do not
    interval: 1m
    input_series:
      - { series: 'milepost_requests_total{job="bad", status="200"}', values: 0+90x20 }
      - { series: 'milepost_requests_total{job="bad", status="503"}', values: 0+10x20 }
      - { series: 'milepost_requests_total{job="good", status="200"}', values: 0+60x20 }
      - { series: 'milepost_requests_total{job="good", status="499"}', values: 0+38x20 }
      - { series: 'milepost_requests_total{job="good", status="502"}', values: 0+2x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: MilepostRequestsFailing
        exp_alerts:
          - exp_labels: { severity: critical, job: bad }
            exp_annotations: { summary: 10% of requests fail. }

  - name: Redis is lost, was never reached by one of two, or was never meant
    interval: 1m
    input_series:
      - { series: 'milepost_state_shared{job="lost", instance="a"}', values: 1x2 0x10 }
      - { series: 'milepost_state_shared{job="pair", instance="b"}', values: 0x12 }
      - { series: 'milepost_state_shared{job="pair", instance="c"}', values: 1x12 }
      - { series: 'milepost_state_shared{job="alone", instance="d"}', values: 0x12 }
    alert_rule_test:
      - eval_time: 10m
        alertname: MilepostRedisLost
        exp_alerts:
          - exp_labels: { severity: warning, job: lost, instance: a }
            exp_annotations: { summary: "a runs without Redis, so reuse falls and nothing is saved." }
          - exp_labels: { severity: warning, job: pair, instance: b }
            exp_annotations: { summary: "b runs without Redis, so reuse falls and nothing is saved." }

  - name: a queue that never empties, and one that does
    interval: 1m
    input_series:
      - { series: 'milepost_waiting_by_reason{job="m", reason="admission"}', values: 3x20 }
      - { series: 'milepost_waiting_by_reason{job="m", reason="slot"}', values: 9x9 0 9x9 }
    alert_rule_test:
      - eval_time: 18m
        alertname: MilepostRequestsWaiting
        exp_alerts:
          - exp_labels: { severity: warning, job: m, reason: admission }
            exp_annotations: { summary: Requests have waited for admission for 15 minutes on end. Add a backend. }

  - name: reuse falls under load, falls with little traffic, or was always low
    interval: 1m
    input_series:
      - { series: 'milepost_prompt_tokens_total{job="busy"}', values: 0+100000x300 }
      - { series: 'milepost_cached_tokens_total{job="busy"}', values: 0+90000x199 18000000+10000x100 }
      - { series: 'milepost_prompt_tokens_total{job="quiet"}', values: 0+1000x300 }
      - { series: 'milepost_cached_tokens_total{job="quiet"}', values: 0+900x199 180000+100x100 }
      - { series: 'milepost_prompt_tokens_total{job="low"}', values: 0+100000x300 }
      - { series: 'milepost_cached_tokens_total{job="low"}', values: 0+10000x300 }
    alert_rule_test:
      - { eval_time: 210m, alertname: MilepostReuseFell }
      - eval_time: 270m
        alertname: MilepostReuseFell
        exp_alerts:
          - exp_labels: { severity: warning, job: busy }
            exp_annotations: { summary: Reuse is under half of the last day's. The dashboard names the causes. }

  - name: faults that recur, and a single one
    interval: 1m
    input_series:
      - { series: 'milepost_failures_total{job="m", phase="prepare"}', values: 0+1x15 }
      - { series: 'milepost_failures_total{job="m", phase="learn"}', values: 0x5 1x9 }
    alert_rule_test:
      - eval_time: 15m
        alertname: MilepostFaults
        exp_alerts:
          - exp_labels: { severity: warning, job: m, phase: prepare }
            exp_annotations: { summary: "Milepost keeps failing in prepare, which costs reuse. Its log says where." }
