# Unit tests of the alert rules, for `promtool test rules`.
rule_files: [../../../docs/prometheus-alerts.yml]
evaluation_interval: 1m

tests:
  - name: an outage alerts steadily through its probes and a false recovery, and a blip or a force does not
    interval: 1m
    input_series:
      - series: 'resilience_circuit_state{name="db",state="open"}'
        values: 0 1 0 1 0 0 1 0x4
      - series: 'resilience_circuit_state{name="db",state="half_open"}'
        values: 0 0 1 0 1 0 0 0x4
      - series: 'resilience_circuit_down{name="db"}'
        values: 0 1 1 1 1 0 1 0x4
      - series: 'resilience_circuit_state{name="blip",state="open"}'
        values: 0 0 1 1 0x7
      - series: 'resilience_circuit_down{name="blip"}'
        values: 0 0 1 1 0x7
      - series: 'resilience_circuit_state{name="forced",state="open"}'
        values: 0x11
      - series: 'resilience_circuit_down{name="forced"}'
        values: 1x11
    alert_rule_test:
      - { alertname: ResilienceCircuitOpen, eval_time: 2m, exp_alerts: [] }
      - alertname: ResilienceCircuitOpen
        eval_time: 3m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db has not closed for 2 minutes" }
      - alertname: ResilienceCircuitOpen
        eval_time: 5m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db has not closed for 2 minutes" }
      - alertname: ResilienceCircuitOpen
        eval_time: 6m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db has not closed for 2 minutes" }
      - { alertname: ResilienceCircuitOpen, eval_time: 10m, exp_alerts: [] }

  - name: an outage with a call every few minutes alerts steadily, and stops once nothing calls
    interval: 1m
    input_series:
      - series: 'resilience_circuit_state{name="db",state="open"}'
        values: 1 0 0 0 1 0 0 0 1 0x20
      - series: 'resilience_circuit_state{name="db",state="half_open"}'
        values: 0 1 1 1 0 1 1 1 0 1x20
      - series: 'resilience_circuit_down{name="db"}'
        values: 1 0 0 0 1 0 0 0 1 0x20
    alert_rule_test:
      - alertname: ResilienceCircuitOpen
        eval_time: 3m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db has not closed for 2 minutes" }
      - alertname: ResilienceCircuitOpen
        eval_time: 7m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db has not closed for 2 minutes" }
      - alertname: ResilienceCircuitOpen
        eval_time: 11m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db has not closed for 2 minutes" }
      - { alertname: ResilienceCircuitOpen, eval_time: 17m, exp_alerts: [] }

  - name: a key that is down alerts, but not for ever once it is idle, and not for the blip of another
    interval: 1m
    input_series:
      - series: 'resilience_circuit_keys{name="api",state="open"}'
        values: 0 1 0 1 0x20
      - series: 'resilience_circuit_keys{name="api",state="half_open"}'
        values: 0 0 1 0 1x20
      - series: 'resilience_circuit_keys_down{name="api"}'
        values: 0 1 1 1 0x10 1 0x8
    alert_rule_test:
      - { alertname: ResilienceKeysOpen, eval_time: 2m, exp_alerts: [] }
      - alertname: ResilienceKeysOpen
        eval_time: 3m
        exp_alerts:
          - exp_labels: { name: api, severity: warning }
            exp_annotations: { summary: "Circuit api has had open keys for 2 minutes" }
      - alertname: ResilienceKeysOpen
        eval_time: 6m
        exp_alerts:
          - exp_labels: { name: api, severity: warning }
            exp_annotations: { summary: "Circuit api has had open keys for 2 minutes" }
      - { alertname: ResilienceKeysOpen, eval_time: 12m, exp_alerts: [] }
      - { alertname: ResilienceKeysOpen, eval_time: 16m, exp_alerts: [] }
      - { alertname: ResilienceKeysOpen, eval_time: 17m, exp_alerts: [] }

  - name: outages that keep coming are flapping; a long one, a ragged restart and one every few minutes are not
    interval: 1m
    input_series:
      - series: 'resilience_circuit_outages_total{name="db"}'
        values: 0+1x30
      - series: 'resilience_circuit_outages_total{name="long"}'
        values: 0 1x29
      - series: 'resilience_circuit_outages_total{name="restart"}'
        values: 0 12 20x28
      - series: 'resilience_circuit_outages_total{name="blips"}'
        values: 0 1x3 2x3 3x3 4x3 5x3 6x3 7x3
    alert_rule_test:
      - { alertname: ResilienceCircuitFlapping, eval_time: 5m, exp_alerts: [] }
      - { alertname: ResilienceCircuitFlapping, eval_time: 15m, exp_alerts: [] }
      - alertname: ResilienceCircuitFlapping
        eval_time: 18m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db keeps opening and closing" }
      - alertname: ResilienceCircuitFlapping
        eval_time: 28m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Circuit db keeps opening and closing" }

  - name: a force alerts only after an hour
    interval: 1m
    input_series:
      - series: 'resilience_circuit_state{name="db",state="forced_closed"}'
        values: 1x70
      - series: 'resilience_circuit_state{name="db",state="forced_open"}'
        values: 0x70
    alert_rule_test:
      - { alertname: ResilienceCircuitLeftForced, eval_time: 59m, exp_alerts: [] }
      - alertname: ResilienceCircuitLeftForced
        eval_time: 61m
        exp_alerts:
          - exp_labels: { name: db, state: forced_closed, severity: warning }
            exp_annotations: { summary: "Circuit db has been forced_closed for an hour" }

  - name: rejections count across instances, but for those of a rate limit
    interval: 1m
    input_series:
      - series: 'resilience_rejections_total{instance="a",policy="db",reason="timed_out"}'
        values: 0+50x15
      - series: 'resilience_calls_total{instance="a",policy="db",outcome="rejected"}'
        values: 0+50x15
      - series: 'resilience_calls_total{instance="b",policy="db",outcome="succeeded"}'
        values: 0+150x15
      - series: 'resilience_rejections_total{instance="a",policy="few",reason="circuit_open"}'
        values: 0+5x15
      - series: 'resilience_calls_total{instance="a",policy="few",outcome="rejected"}'
        values: 0+5x15
      - series: 'resilience_calls_total{instance="a",policy="few",outcome="succeeded"}'
        values: 0+95x15
      - series: 'resilience_rejections_total{instance="a",policy="quota",reason="rate_limited"}'
        values: 0+50x15
      - series: 'resilience_calls_total{instance="a",policy="quota",outcome="rejected"}'
        values: 0+50x15
    alert_rule_test:
      - { alertname: ResilienceCallsRejected, eval_time: 4m, exp_alerts: [] }
      - alertname: ResilienceCallsRejected
        eval_time: 10m
        exp_alerts:
          - exp_labels: { policy: db, severity: critical }
            exp_annotations: { summary: "25% of the calls of db are refused or time out" }

  - name: a budget that stays spent alerts
    interval: 1m
    input_series:
      - series: 'resilience_retries_stopped_total{policy="db",reason="budget"}'
        values: 0+9x15
      - series: 'resilience_retries_stopped_total{policy="db",reason="exhausted"}'
        values: 0+9x15
      - series: 'resilience_retries_stopped_total{policy="blip",reason="budget"}'
        values: 0 500x15
    alert_rule_test:
      - { alertname: ResilienceRetryBudgetSpent, eval_time: 9m, exp_alerts: [] }
      - alertname: ResilienceRetryBudgetSpent
        eval_time: 12m
        exp_alerts:
          - exp_labels: { policy: db, reason: budget, severity: warning }
            exp_annotations: { summary: "Retries of db do not help, and are held back" }

  - name: a queue that never empties alerts
    interval: 1m
    input_series:
      - series: 'resilience_bulkhead_queued{name="db"}'
        values: 3x6
      - series: 'resilience_bulkhead_queued{name="bursty"}'
        values: 9 9 0 9 9 9 9
    alert_rule_test:
      - alertname: ResilienceBulkheadSaturated
        eval_time: 6m
        exp_alerts:
          - exp_labels: { name: db, severity: warning }
            exp_annotations: { summary: "Bulkhead db has had a queue for 5 minutes" }

  - name: one call of an unknown policy alerts at once
    interval: 1m
    input_series:
      - series: 'resilience_rejections_total{instance="a",policy="pay",reason="unknown_policy"}'
        values: 0 0 1x9
    alert_rule_test:
      - { alertname: ResilienceUnknownPolicy, eval_time: 1m, exp_alerts: [] }
      - alertname: ResilienceUnknownPolicy
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: a, policy: pay, reason: unknown_policy, severity: critical }
            exp_annotations: { summary: "Calls of pay need a name that nothing defines" }
      - { alertname: ResilienceUnknownPolicy, eval_time: 9m, exp_alerts: [] }

  - name: a refused file alerts until it is mended
    interval: 1m
    input_series:
      - series: 'resilience_last_reload_successful'
        values: 1 0x6 1
    alert_rule_test:
      - { alertname: ResilienceReloadFailed, eval_time: 5m, exp_alerts: [] }
      - alertname: ResilienceReloadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "The configuration was refused, and an older one is in force" }
      - { alertname: ResilienceReloadFailed, eval_time: 8m, exp_alerts: [] }

  - name: losing Redis is one alert and not one for each shared state
    interval: 1m
    input_series:
      - series: 'resilience_redis_reachable{instance="a"}'
        values: 0x6
      - series: 'resilience_circuit_in_sync{instance="a",name="db"}'
        values: 0x6
      - series: 'resilience_redis_reachable{instance="b"}'
        values: 1x6
      - series: 'resilience_circuit_in_sync{instance="b",name="db"}'
        values: 1x6
      - series: 'resilience_rate_limit_in_sync{instance="never_joined",name="quota"}'
        values: 0x6
    alert_rule_test:
      - { alertname: ResilienceRedisUnreachable, eval_time: 1m, exp_alerts: [] }
      - alertname: ResilienceRedisUnreachable
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations: { summary: "Redis does not answer, so shared circuits and limits are on their own" }
      - alertname: ResilienceOutOfSync
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: never_joined, name: quota, severity: warning }
            exp_annotations: { summary: "quota is meant to be shared, but is on its own" }
