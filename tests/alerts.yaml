# For `promtool test rules`. It runs on the chart's rules as rendered for the pipelines `shop` and `crm`, and on the plain ones.
rule_files: [rules.yaml]
tests:
  - name: a healthy leader with a standby fires no alert, even without a limit on WAL
    interval: 1m
    input_series:
      - {series: 'pgsluice_state{namespace="data", job="cdc-shop", pod="a", state="streaming"}', values: 1x30}
      - {series: 'pgsluice_state{namespace="data", job="cdc-shop", pod="a", state="blocked"}', values: 0x30}
      - {series: 'pgsluice_state{namespace="data", job="cdc-shop", pod="b", state="standby"}', values: 1x30}
      - {series: 'pgsluice_state{namespace="data", job="cdc-crm", pod="c", state="loading"}', values: 1x30}
      - {series: 'pgsluice_lag_seconds{namespace="data", job="cdc-shop"}', values: 0x26 90 90 90 90}
      - {series: 'pgsluice_stale_tables{namespace="data", job="cdc-shop"}', values: 0x30}
      - {series: 'pgsluice_retained_wal_bytes{namespace="data", job="cdc-shop"}', values: 1e12x30}
      - {series: 'pgsluice_wal_headroom_bytes{namespace="data", job="cdc-shop"}', values: +Inf+0x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}

  - name: a blocked pipeline falls behind and uses up its headroom
    interval: 1m
    input_series:
      - {series: 'pgsluice_state{namespace="data", job="cdc-shop", state="blocked"}', values: 1x30}
      - {series: 'pgsluice_lag_seconds{namespace="data", job="cdc-shop"}', values: 0+60x30}
      - {series: 'pgsluice_retained_wal_bytes{namespace="data", job="cdc-shop"}', values: 0+1024x30}
      - {series: 'pgsluice_wal_headroom_bytes{namespace="data", job="cdc-shop"}', values: 30720-1024x30}
    alert_rule_test:
      - alertname: PgsluiceBlocked
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: data, job: cdc-shop, severity: critical}
            exp_annotations:
              summary: cdc-shop is blocked; `pgsluice status` shows the error code, the cause and the mend.
              runbook_url: docs/runbook.md#blocked
      - alertname: PgsluiceLag
        eval_time: 10m
        exp_alerts:
          - exp_labels: {namespace: data, job: cdc-shop, severity: warning}
            exp_annotations: {summary: cdc-shop is 10m 0s behind its database., runbook_url: docs/runbook.md#lag}
      - {alertname: PgsluiceWalHeadroom, eval_time: 14m, exp_alerts: []}
      - alertname: PgsluiceWalHeadroom
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: data, job: cdc-shop, severity: critical}
            exp_annotations:
              summary: cdc-shop loses its slot after 10kiB more of WAL.
              runbook_url: docs/runbook.md#wal-headroom

  - name: persistent retries, and tables that are stale or held
    interval: 1m
    input_series:
      - {series: 'pgsluice_state{namespace="data", job="cdc-shop", state="retrying"}', values: 1x30}
      - {series: 'pgsluice_stale_tables{namespace="data", job="cdc-crm"}', values: 2x30}
      - {series: 'pgsluice_held_tables{namespace="data", job="cdc-shop"}', values: 1x30}
    alert_rule_test:
      - {alertname: PgsluiceRetrying, eval_time: 4m, exp_alerts: []}
      - alertname: PgsluiceRetrying
        eval_time: 6m
        exp_alerts:
          - exp_labels: {namespace: data, job: cdc-shop, severity: warning}
            exp_annotations:
              summary: cdc-shop is retrying after an error; its log has the code and the cause.
              runbook_url: docs/runbook.md#blocked
      - alertname: PgsluiceStale
        eval_time: 16m
        exp_alerts:
          - exp_labels: {namespace: data, job: cdc-crm, severity: warning}
            exp_annotations:
              summary: cdc-crm has 2 stale table(s) that need `pgsluice resync`.
              runbook_url: docs/runbook.md#stale
      - alertname: PgsluiceHeld
        eval_time: 16m
        exp_alerts:
          - exp_labels: {namespace: data, job: cdc-shop, severity: warning}
            exp_annotations:
              summary: cdc-shop has 1 held table(s), which its config does not name.
              runbook_url: docs/runbook.md#stale

  - name: one pipeline disappears, and the other has only a standby
    interval: 1m
    input_series:
      - {series: 'pgsluice_state{namespace="data", job="cdc-shop", state="streaming"}', values: 1x5 stale}
      - {series: 'pgsluice_state{namespace="data", job="cdc-crm", pod="a", state="streaming"}', values: 1x5 stale}
      - {series: 'pgsluice_state{namespace="data", job="cdc-crm", pod="b", state="standby"}', values: 1x30}
    alert_rule_test:
      - {alertname: PgsluiceAbsent, eval_time: 8m, exp_alerts: []}
      - alertname: PgsluiceAbsent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {namespace: data, job: cdc-shop, severity: critical}
            exp_annotations:
              summary: There is no leader for cdc-shop, and its slot retains WAL.
              runbook_url: docs/runbook.md#absent
          - exp_labels: {namespace: data, job: cdc-crm, severity: critical}
            exp_annotations:
              summary: There is no leader for cdc-crm, and its slot retains WAL.
              runbook_url: docs/runbook.md#absent

  - name: nothing was ever scraped
    interval: 1m
    promql_expr_test:
      - expr: group(ALERTS{alertname="PgsluiceAbsent", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: "{}", value: 1}]
