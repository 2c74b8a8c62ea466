{{- range include "pgsluice.pipelines" . | fromJsonArray }}
{{- $selector := include "pgsluice.selector" (list $ . "run") }}
{{- $standby := gt (int .replicas) 1 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .id }}
  labels: {{- $selector | nindent 4 }}
data: {{- dict "pgsluice.toml" .config | toYaml | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .id }}
  labels: {{- $selector | nindent 4 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  minReadySeconds: 5
  # One ready pod always remains to take over. With a standby, that needs no surge pod and so no extra node.
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary 0 1 $standby }}
      maxUnavailable: {{ ternary 1 0 $standby }}
  template:
    {{- include "pgsluice.pod" (list $ . .id "run") | nindent 4 }}
      {{- if and $standby .separateNodes }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- $selector | nindent 18 }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .id }}
  labels: {{- $selector | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  # A blocked pipeline is not ready, but its consumers still need its schemas.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 8432, targetPort: http}
{{- if $standby }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .id }}
  labels: {{- $selector | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  maxUnavailable: 1
  # Otherwise a blocked pipeline would prevent a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
{{- end }}
