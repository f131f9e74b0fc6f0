{{- /*
A Job makes the peers' key, because a template could keep one only with `lookup`, which
`helm template` and Argo CD lack. The Job is no hook, so that the agents never wait for it.
*/}}
{{- define "nearside.peerKey.pod" -}}
{{- $root := .root -}}
metadata:
  labels:
    app.kubernetes.io/name: nearside-peer-key
spec:
  serviceAccountName: {{ .name }}
  restartPolicy: OnFailure
  {{- include "nearside.job.placement" $root | nindent 2 }}
  containers:
    - name: create-peer-key
      {{- include "nearside.image" $root | nindent 6 }}
      args:
        - create-peer-key
        - --secret={{ $root.Release.Namespace }}/nearside-peers
        {{- if not (include "nearside.edgeLabel" $root) }}
        - {{ printf "--api-server=%s" (include "nearside.apiServer" $root) | quote }}
        {{- end }}
      {{- include "nearside.job.container" $root | nindent 6 }}
{{- end }}

{{- define "nearside.peerKey.metadata" -}}
namespace: {{ .root.Release.Namespace }}
labels:
  app.kubernetes.io/name: nearside-peer-key
{{- if .isHook }}
annotations:
  helm.sh/hook: pre-upgrade
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- end }}

{{- define "nearside.peerKey" }}
{{- $pod := include "nearside.peerKey.pod" . }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  {{- include "nearside.peerKey.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .name }}
  {{- include "nearside.peerKey.metadata" . | nindent 2 }}
rules:
  # The Job uses server-side apply, for which even `create` can be confined to one name.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [nearside-peers]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .name }}
  {{- include "nearside.peerKey.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ .name }}
    namespace: {{ .root.Release.Namespace }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- if .isHook }}
  name: {{ .name }}
  {{- include "nearside.peerKey.metadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
  {{- else }}
  # A Job's pod cannot be changed, so each version of it has a name of its own.
  name: {{ .name }}-{{ print $pod .root.Release.Revision | sha256sum | trunc 8 }}
  {{- include "nearside.peerKey.metadata" . | nindent 2 }}
  annotations:
    # Each sync runs the Job again, in case the Secret has gone.
    argocd.argoproj.io/sync-options: Force=true,Replace=true
  {{- end }}
spec:
  # This outlasts days without the API server.
  backoffLimit: 1000
  template:
    {{- $pod | nindent 4 }}
{{- end }}

{{- if and .Values.peers.enabled (not .Values.peers.existingSecret) }}
{{- include "nearside.peerKey" (dict "root" . "name" "nearside-peer-key") }}
{{- /*
The chart of 0.1.0 rendered the Secret, so Helm would delete it during the upgrade. A hook runs the
same command first, which marks the Secret as one to keep.
*/}}
{{- $annotations := lookup "v1" "Secret" .Release.Namespace "nearside-peers" | dig "metadata" "annotations" dict }}
{{- if and (hasKey $annotations "meta.helm.sh/release-name") (not (hasKey $annotations "helm.sh/resource-policy")) }}
{{- include "nearside.peerKey" (dict "root" . "name" "nearside-keep-peer-key" "isHook" true) }}
{{- end }}
{{- end }}
