{{- $labels := include "pgsluice.release" . | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- merge dict $labels .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ quote .Values.serviceMonitor.interval }}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
{{- /* files/alerts.yaml, restricted to this release. Each job is named after its Service, so each gets an absent(). */}}
{{- $jobs := list }}
{{- $absences := list }}
{{- range include "pgsluice.pipelines" . | fromJsonArray }}
  {{- $jobs = append $jobs .id }}
  {{- $absences = append $absences (printf `absent(pgsluice_state{namespace=%q, job=%q})` $.Release.Namespace .id) }}
{{- end }}
{{- $rules := .Files.Get "files/alerts.yaml"
  | replace `on () absent(pgsluice_state{job!=""})` (join " or " $absences)
  | replace `job!=""` (printf `namespace=%q, job=~%q` .Release.Namespace (join "|" $jobs))
  | fromYaml }}
{{- range (first $rules.groups).rules }}
  {{- $_ := set .annotations "runbook_url" (replace "docs/runbook.md" $.Values.prometheusRule.runbookUrl .annotations.runbook_url) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- merge dict $labels .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
