{{- /* `helm upgrade --reuse-values` leaves out the values that the earlier chart lacked. */}}
{{- $values := .Values.controller | default dict }}
{{- if ne (toString $values.enabled) "false" }}
{{- /* The controller may write every Service's status, so it keeps off edge nodes if it can. */}}
{{- $role := dict "key" "node-role.kubernetes.io/control-plane" "operator" "Exists" }}
{{- $preference := dict "weight" 100 "preference" (dict "matchExpressions" (list $role)) }}
{{- $affinity := dict "nodeAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $preference)) }}
{{- /* The agents' nodeSelector and affinity may select only edge nodes, so it takes neither. */}}
{{- $job := dict "Files" .Files "Values" (omit .Values "nodeSelector" "affinity") }}
{{- $placement := include "nearside.job.placement" $job | fromYaml }}
{{- $selector := merge (dict) ($values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") }}
{{- $placement = mergeOverwrite $placement (dict "affinity" $affinity "nodeSelector" $selector) }}
{{- $shared := list "announce-ranges" "default-load-balancer" "external-ip-ranges" "log-format" "log-level" "pool-address-hosts" "pool-label" "service-proxy-name" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearside-controller
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: nearside-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearside-controller
  labels:
    app.kubernetes.io/name: nearside-controller
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nearside-controller
  labels:
    app.kubernetes.io/name: nearside-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nearside-controller
subjects:
  - kind: ServiceAccount
    name: nearside-controller
    namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nearside-controller
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: nearside-controller
spec:
  # No traffic depends on the controller, so one is enough.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: nearside-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearside-controller
    spec:
      serviceAccountName: nearside-controller
      {{- toYaml $placement | nindent 6 }}
      containers:
        - name: controller
          {{- include "nearside.image" . | nindent 10 }}
          args:
            - controller
            {{- if not (include "nearside.edgeLabel" .) }}
            - {{ printf "--api-server=%s" (include "nearside.apiServer" .) | quote }}
            {{- end }}
            {{- range $name, $value := .Values.flags }}
            {{- if and (has $name $shared) (not (kindIs "invalid" $value)) }}
            - {{ printf "--%s=%s" $name (include "nearside.word" $value) | quote }}
            {{- end }}
            {{- end }}
          resources:
            requests:
              cpu: 5m
              memory: 24Mi
          {{- include "nearside.job.container" . | nindent 10 }}
{{- end }}
