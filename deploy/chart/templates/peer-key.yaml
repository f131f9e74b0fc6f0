{{- if and .Values.peers.enabled (not .Values.peers.existingSecret) }}
{{- /* The cluster's own stays, as a new key would cut every offline node off from its pool. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace "nearside-peers" | dig "data" "keys" "" -}}
apiVersion: v1
kind: Secret
metadata:
  name: nearside-peers
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nearside.labels" . | nindent 4 }}
data:
  keys: {{ $kept | default (printf "%s\n" (randBytes 32) | b64enc) }}
{{- end }}
