# Alert rules for Prometheus 2.42 or later: list this file under `rule_files`. guides/operating.md explains each.
groups:
  - name: resilience
    rules:
      # A probe makes the circuit half-open for a moment, which must not restart the wait. A circuit that nothing calls
      # never closes, but is no longer down.
      - alert: ResilienceCircuitOpen
        expr: |
          sum without (state) (resilience_circuit_state{state=~"open|half_open"}) == 1
            and max_over_time(resilience_circuit_down[5m]) == 1
        for: 2m
        keep_firing_for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Circuit {{ $labels.name }} has not closed for 2 minutes"

      # The reqwest middleware gives each origin a key, so the outage of one among several shows here.
      - alert: ResilienceKeysOpen
        expr: |
          sum without (state) (resilience_circuit_keys{state=~"open|half_open"}) > 0
            and max_over_time(resilience_circuit_keys_down[1m]) > 0
        for: 2m
        keep_firing_for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Circuit {{ $labels.name }} has had open keys for 2 minutes"

      # Most short outages fall between two scrapes, and one restart can make several. `increase` extrapolates, so 1.5
      # means two.
      - alert: ResilienceCircuitFlapping
        expr: increase(resilience_circuit_outages_total[5m]) > 1.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Circuit {{ $labels.name }} keeps opening and closing"

      - alert: ResilienceCircuitLeftForced
        expr: resilience_circuit_state{state=~"forced_open|forced_closed"} == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Circuit {{ $labels.name }} has been {{ $labels.state }} for an hour"

      - alert: ResilienceCallsRejected
        expr: |
          sum without (instance, reason) (rate(resilience_rejections_total{reason!="rate_limited"}[5m]))
            / sum without (instance, outcome) (rate(resilience_calls_total[5m])) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls of {{ $labels.policy }} are refused or time out"

      - alert: ResilienceRetryBudgetSpent
        expr: rate(resilience_retries_stopped_total{reason="budget"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Retries of {{ $labels.policy }} do not help, and are held back"

      - alert: ResilienceBulkheadSaturated
        expr: resilience_bulkhead_queued > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Bulkhead {{ $labels.name }} has had a queue for 5 minutes"

      - alert: ResilienceUnknownPolicy
        expr: increase(resilience_rejections_total{reason="unknown_policy"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Calls of {{ $labels.policy }} need a name that nothing defines"

      - alert: ResilienceReloadFailed
        expr: resilience_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The configuration was refused, and an older one is in force"

      - alert: ResilienceRedisUnreachable
        expr: resilience_redis_reachable == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Redis does not answer, so shared circuits and limits are on their own"

      - alert: ResilienceOutOfSync
        expr: |
          (resilience_circuit_in_sync == 0 or resilience_rate_limit_in_sync == 0)
            unless ignoring (name) resilience_redis_reachable == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} is meant to be shared, but is on its own"
