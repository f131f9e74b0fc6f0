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
      {{- include "nearside.job.placement" . | nindent 6 }}
      containers:
        - name: retire
          {{- include "nearside.image" . | nindent 10 }}
          args:
            - retire
            - --daemonset={{ .Release.Namespace }}/nearside
            {{- if not (include "nearside.edgeLabel" .) }}
            - {{ printf "--api-server=%s" (include "nearside.apiServer" .) | quote }}
            {{- end }}
            - --timeout-seconds={{ int64 .Values.uninstallTimeoutSeconds }}
          {{- include "nearside.job.container" . | nindent 10 }}
