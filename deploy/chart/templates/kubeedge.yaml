{{- if and (eq .Values.preset "kubeedge") .Values.edgeOnly }}
# CloudCore makes the agents' requests with its own rights, which cover only Nodes and Services.
# KubeEdge's ClusterRole cloudcore takes in the rules of every ClusterRole that has this label.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearside-cloudcore
  labels:
    {{- include "nearside.labels" . | nindent 4 }}
    rbac/aggregate-to-cloudcore: "true"
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  - apiGroups: [multicluster.x-k8s.io]
    resources: [serviceimports]
    verbs: [list]
---
# CloudCore rewrites some EndpointSlices in lists, so the agents read those by name. With the feature
# gate requireAuthorization, MetaServer checks their own right to do so.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearside-kubeedge
  labels:
    {{- include "nearside.labels" . | nindent 4 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nearside-kubeedge
  labels:
    {{- include "nearside.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nearside-kubeedge
subjects:
  - kind: ServiceAccount
    name: nearside
    namespace: {{ .Release.Namespace }}
{{- end }}
