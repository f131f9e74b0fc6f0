{{/* The part of a pod's spec that the Jobs share. */}}
{{- define "nearside.job.placement" -}}
# The Job needs no Service, and reaches the API server as the agents do. Where they run on
# edge nodes only, it runs in the cloud and uses the ClusterIP.
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
{{- $edge := include "nearside.edgeLabel" . | fromYaml }}
{{- range $key := concat (list "priorityClassName" "imagePullSecrets") (empty $edge | ternary (list "nodeSelector") list) }}
{{- with get $.Values $key }}
{{- dict $key . | toYaml | nindent 0 }}
{{- end }}
{{- end }}
{{- $affinity := empty $edge | ternary .Values.affinity (include "nearside.job.inTheCloud" $edge | fromYaml) }}
{{ include "nearside.affinity" (list . $affinity) }}
# A pod that tolerated every taint could be sent to a node that is offline.
tolerations:
  - key: node-role.kubernetes.io/control-plane
    operator: Exists
  - key: node.kubernetes.io/not-ready
    operator: Exists
  - key: CriticalAddonsOnly
    operator: Exists
  {{- range .Values.tolerations }}
  {{- if .key }}
  {{- list . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
{{- end }}

{{/* Takes the label of the edge nodes, and gives an affinity for the other nodes. */}}
{{- define "nearside.job.inTheCloud" -}}
{{- range $key, $value := . }}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions:
          - {key: {{ $key }}, operator: NotIn, values: [{{ quote $value }}]}
          - {key: kubernetes.io/os, operator: In, values: [linux]}
{{- end }}
{{- end }}

{{/* The part of a container that the Jobs share. */}}
{{- define "nearside.job.container" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}
