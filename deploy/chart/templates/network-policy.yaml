{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote $.Release.Name }}
  labels: {{- include "pgsluice.release" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pgsluice.release" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - from: {{ toJson .from }}
      ports: [{port: http}]
  {{- with .egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
