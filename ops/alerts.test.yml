# Run with `promtool test rules alerts.test.yml`. Each value is one minute.
rule_files: [alerts.yml]

tests:
  - name: ordinary contention, a revocation and a brief outage raise nothing
    interval: 1m
    input_series:
      - series: fencelock_acquisitions_total{outcome="granted"}
        values: 0+100x30
      - series: fencelock_acquisitions_total{outcome="busy"}
        values: 0+100x30
      - series: fencelock_acquisitions_total{outcome="unavailable"}
        values: 0x23 9x6
      - series: fencelock_wait_timeouts_total
        values: 0+2x30
      - series: fencelock_renewals_total
        values: 0+100x30
      - series: fencelock_renewal_failures_total
        values: 0+1x30
      - series: fencelock_losses_total{reason="revoked"}
        values: 0x20 1x20
      - series: fencelock_losses_total{reason="hold_limit"}
        values: 0x20 1x20
      - series: fencelock_watchdog_lateness_seconds_bucket{le="1"}
        values: 0+10x30
      - series: fencelock_watchdog_lateness_seconds_bucket{le="2.5"}
        values: 0+10x30
      - series: fencelock_watchdog_lateness_seconds_bucket{le="+Inf"}
        values: 0+10x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: an old loss is over
    interval: 1m
    input_series:
      - series: fencelock_losses_total{reason="gone"}
        values: 0x5 1x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: one lock gone at a renewal
    interval: 1m
    input_series:
      - series: fencelock_losses_total{reason="gone"}
        values: 0x20 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockStoreForgotLock"}', value: 1 }

  - name: one lock gone at its release
    interval: 1m
    input_series:
      - series: fencelock_losses_total{reason="gone"}
        values: 0x30
      - series: fencelock_releases_not_owner_total
        values: 0x20 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockStoreForgotLock"}', value: 1 }

  - name: one rejection by the fence
    interval: 1m
    input_series:
      - series: fencelock_fence_rejections_total
        values: 0x20 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockStaleHolderFenced"}', value: 1 }

  - name: one lease that ran out
    interval: 1m
    input_series:
      - series: fencelock_losses_total{reason="expired"}
        values: 0x20 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockLeaseExpired"}', value: 1 }

  - name: a lasting outage
    interval: 1m
    input_series:
      - series: fencelock_acquisitions_total{outcome="unavailable"}
        values: 0+5x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockStoreUnavailable"}', value: 1 }

  - name: a store that turned unsafe
    interval: 1m
    input_series:
      - series: fencelock_acquisitions_total{outcome="unsafe_store"}
        values: 0x20 1x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockStoreRefused"}', value: 1 }

  - name: no renewal succeeds
    interval: 1m
    input_series:
      - series: fencelock_renewals_total
        values: 7x30
      - series: fencelock_renewal_failures_total
        values: 0+5x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockRenewalsFailing"}', value: 1 }

  - name: a tenth of the waits time out
    interval: 1m
    input_series:
      - series: fencelock_acquisitions_total{outcome="granted"}
        values: 0+90x30
      - series: fencelock_acquisitions_total{outcome="busy"}
        values: 0+10x30
      - series: fencelock_wait_timeouts_total
        values: 0+10x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockWaitsTimingOut"}', value: 1 }

  - name: one pause of two seconds among many punctual renewals
    interval: 1m
    input_series:
      - series: fencelock_watchdog_lateness_seconds_bucket{le="1"}
        values: 0+1000x20 20999+1000x9
      - series: fencelock_watchdog_lateness_seconds_bucket{le="2.5"}
        values: 0+1000x30
      - series: fencelock_watchdog_lateness_seconds_bucket{le="+Inf"}
        values: 0+1000x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FencelockProcessPaused"}', value: 1 }
