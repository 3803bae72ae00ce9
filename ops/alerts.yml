# Prometheus alert rules for programs that use fencelock. See docs/metrics.md.
groups:
  - name: fencelock
    rules:
      - alert: FencelockStoreForgotLock
        expr: >-
          sum by (job, store, namespace) (increase(fencelock_losses_total{reason="gone"}[10m])) > 0
          or sum by (job, store, namespace) (increase(fencelock_releases_not_owner_total[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "The store forgot a held lock in {{ $labels.namespace }}, so holders may have overlapped. Run `fencelock doctor`."

      - alert: FencelockStaleHolderFenced
        expr: >-
          sum by (job, store, namespace) (increase(fencelock_fence_rejections_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The fence turned away a stale holder of a lock in {{ $labels.namespace }}. Check its unfenced side effects."

      - alert: FencelockLeaseExpired
        expr: >-
          sum by (job, store, namespace) (increase(fencelock_losses_total{reason="expired"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A lock in {{ $labels.namespace }} ran out under its holder, which was paused or cut off from the store."

      - alert: FencelockStoreUnavailable
        expr: >-
          sum by (job, store) (rate(fencelock_acquisitions_total{outcome="unavailable"}[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Requests for locks fail, as {{ $labels.store }} is unavailable."

      - alert: FencelockStoreRefused
        expr: >-
          sum by (job, store) (increase(fencelock_acquisitions_total{outcome=~"denied|unsafe_store"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Requests for locks fail, as {{ $labels.store }} denies access or has become unsafe. Run `fencelock doctor`."

      - alert: FencelockRenewalsFailing
        expr: >-
          sum by (job, store) (rate(fencelock_renewal_failures_total[5m]))
          > 0.1 * sum by (job, store) (rate(fencelock_renewals_total[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Renewals on {{ $labels.store }} keep failing, so locks are close to being lost."

      - alert: FencelockWaitsTimingOut
        expr: >-
          sum by (job, store, namespace) (rate(fencelock_wait_timeouts_total[5m]))
          > 0.05 * sum by (job, store, namespace) (rate(fencelock_acquisitions_total[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of requests for locks in {{ $labels.namespace }} wait in vain. Run `fencelock watch`."

      - alert: FencelockProcessPaused
        expr: >-
          histogram_quantile(1, sum by (job, instance, le) (rate(fencelock_watchdog_lateness_seconds_bucket[10m]))) > 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} stood still for over a second while it held a lock."
