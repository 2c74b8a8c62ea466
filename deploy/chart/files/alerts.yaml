# Prometheus rules. Each `job` is one pipeline. The chart replaces `job!=""` with the jobs of its release.
groups:
  - name: pgsluice
    rules:
      - alert: PgsluiceLag
        expr: max by (namespace, job) (pgsluice_lag_seconds{job!=""}) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is {{ $value | humanizeDuration }} behind its database."
          runbook_url: docs/runbook.md#lag

      - alert: PgsluiceWalHeadroom
        expr: >-
          min by (namespace, job) (pgsluice_wal_headroom_bytes{job!=""})
          <= max by (namespace, job) (pgsluice_retained_wal_bytes{job!=""})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} loses its slot after {{ $value | humanize1024 }}B more of WAL."
          runbook_url: docs/runbook.md#wal-headroom

      - alert: PgsluiceBlocked
        expr: max by (namespace, job) (pgsluice_state{job!="", state="blocked"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} is blocked; `pgsluice status` shows the error code, the cause and the mend."
          runbook_url: docs/runbook.md#blocked

      - alert: PgsluiceRetrying
        expr: max by (namespace, job) (pgsluice_state{job!="", state="retrying"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is retrying after an error; its log has the code and the cause."
          runbook_url: docs/runbook.md#blocked

      - alert: PgsluiceStale
        expr: max by (namespace, job) (pgsluice_stale_tables{job!=""}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has {{ $value }} stale table(s) that need `pgsluice resync`."
          runbook_url: docs/runbook.md#stale

      - alert: PgsluiceHeld
        expr: max by (namespace, job) (pgsluice_held_tables{job!=""}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has {{ $value }} held table(s), which its config does not name."
          runbook_url: docs/runbook.md#stale

      # A pipeline scraped in the last day has only starting or standby processes, or no pipeline is scraped at all.
      - alert: PgsluiceAbsent
        expr: >-
          max by (namespace, job) (max_over_time(pgsluice_state{job!=""}[1d]))
          unless max by (namespace, job) (pgsluice_state{job!="", state!~"starting|standby"} == 1)
          or on () absent(pgsluice_state{job!=""})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'There is no leader for {{ or $labels.job "any pipeline" }}, and its slot retains WAL.'
          runbook_url: docs/runbook.md#absent
