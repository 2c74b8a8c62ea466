{{- /* `helm uninstall` prints only the names of the objects that it keeps, so the reminder is a name. */}}
{{- range include "pgsluice.pipelines" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .id }}.slot-keeps-wal-until-you-run-pgsluice-teardown
  labels: {{- include "pgsluice.selector" (list $ . "reminder") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  README: |
    Removing the pipeline {{ .name }} leaves its replication slot in PostgreSQL, so that a new install resumes from
    its checkpoint. Until then the slot retains WAL on the server's disk, up to max_slot_wal_keep_size. To drop it, run

      pgsluice teardown --name={{ .name }} --postgres URL --brokers HOST:PORT

    and then delete this ConfigMap. The pipeline's last config is in the key pgsluice.toml.
  {{- dict "pgsluice.toml" .config | toYaml | nindent 2 }}
{{- end }}
