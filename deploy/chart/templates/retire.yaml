{{- /*
Pinned programs outlive their agent, so `helm uninstall` first has every agent clean its node.
Patching a privileged DaemonSet is as good as root, so that right exists only meanwhile.
*/}}
{{- define "nearside.retire.metadata" -}}
name: nearside-retire
namespace: {{ .Release.Namespace }}
labels:
  app.kubernetes.io/name: nearside-retire
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nearside.retire.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "nearside.retire.metadata" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [nearside]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "nearside.retire.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nearside-retire
subjects:
  - kind: ServiceAccount
    name: nearside-retire
    namespace: {{ .Release.Namespace }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "nearside.retire.metadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearside-retire
    spec:
      serviceAccountName: nearside-retire
      restartPolicy: Never
      # It outlasts the Services, and reaches the API server as the agents do. Where they run on edge
      # nodes only, it runs in the cloud and uses the ClusterIP.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- $edge := include "nearside.edgeLabel" . | fromYaml }}
      {{- range $key := concat (list "priorityClassName" "imagePullSecrets") (empty $edge | ternary (list "nodeSelector" "affinity") list) }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- range $key, $value := $edge }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: {{ $key }}, operator: NotIn, values: [{{ quote $value }}]}
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
      {{- end }}
      # Not every taint, or it could be sent to a node that is offline.
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: node.kubernetes.io/not-ready
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
        {{- range .Values.tolerations }}
        {{- if .key }}
        {{- list . | toYaml | nindent 8 }}
        {{- end }}
        {{- end }}
      containers:
        - name: retire
          {{- include "nearside.image" . | nindent 10 }}
          args:
            - retire
            - --daemonset={{ .Release.Namespace }}/nearside
            {{- if not $edge }}
            - {{ printf "--api-server=%s" (include "nearside.apiServer" .) | quote }}
            {{- end }}
            - --timeout-seconds={{ int64 .Values.uninstallTimeoutSeconds }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
