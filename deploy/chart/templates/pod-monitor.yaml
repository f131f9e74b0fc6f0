{{- if include "nearside.metricsAddress" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: nearside
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (include "nearside.labels" . | fromYaml) (.Values.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "nearside.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
