{{- range include "pgsluice.pipelines" . | fromJsonArray }}
{{- if .verify.enabled }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .id }}-verify
  labels: {{- include "pgsluice.selector" (list $ . "verify") | nindent 4 }}
spec:
  schedule: {{ quote .verify.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        {{- include "pgsluice.pod" (list $ . .id "verify") | nindent 8 }}
          restartPolicy: Never
{{- end }}
{{- end }}
