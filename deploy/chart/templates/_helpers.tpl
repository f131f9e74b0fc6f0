{{/* A node has room for one agent, so names do not depend on the release's. */}}
{{- define "nearside.labels" -}}
app.kubernetes.io/name: nearside
{{- end }}

{{- define "nearside.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes (list $ KEY), and gives that value, or else the preset's. */}}
{{- define "nearside.setting" -}}
{{- $root := first . }}
{{- $preset := $root.Files.Get (printf "presets/%s.yaml" $root.Values.preset) | fromYaml }}
{{- get $root.Values (last .) | default (get $preset (last .)) }}
{{- end }}

{{/* The label of the nodes that the agents are confined to, as YAML, or nothing. */}}
{{- define "nearside.edgeLabel" -}}
{{- with (.Files.Get (printf "presets/%s.yaml" .Values.preset) | fromYaml).edgeLabel }}
  {{- if $.Values.edgeOnly }}{{ toYaml . }}
  {{- else if not $.Values.apiServer }}
    {{- fail "edgeOnly=false: only edge nodes have the platform's proxy; add --set apiServer=https://HOST:PORT" }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "nearside.apiServer" -}}
{{- include "nearside.setting" (list . "apiServer")
  | default (include "nearside.foundApiServer" .)
  | required "the cluster gives no single address for its API server; add --set apiServer=https://HOST:PORT" }}
{{- end }}

{{/*
The address that kubeadm gives to joining nodes, or else the API server's if there is only one.
One of several would be a hidden single point of failure.
*/}}
{{- define "nearside.foundApiServer" -}}
{{- if not (include "nearside.setting" (list . "apiServer")) }}
  {{- $joining := lookup "v1" "ConfigMap" "kube-public" "cluster-info" | dig "data" "kubeconfig" "" | fromYaml }}
  {{- $slice := lookup "discovery.k8s.io/v1" "EndpointSlice" "default" "kubernetes" }}
  {{- if $joining.clusters }}
    {{- (first $joining.clusters).cluster.server }}
  {{- else if eq (len ($slice.endpoints | default list)) 1 }}
    {{- $host := first (first $slice.endpoints).addresses }}
    {{- printf "https://%s:%v" (ternary (printf "[%s]" $host) $host (contains ":" $host)) (first $slice.ports).port }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A flag's value. Numbers from a values file are floats, which would print as 1e+06. */}}
{{- define "nearside.word" -}}
{{- if kindIs "slice" . }}{{ join "," . }}
{{- else if kindIs "float64" . }}{{ int64 . }}
{{- else }}{{ . }}
{{- end }}
{{- end }}

{{- define "nearside.args" -}}
- run
{{- range $name, $value := .Values.flags }}
  {{- if has $name (list "api-server" "runtime-socket") }}
    {{- fail (printf "flags.%s: use the value %s" $name ($name | replace "-" "_" | camelcase | untitle)) }}
  {{- else if has $name (list "node-name" "pin-dir" "state-dir" "kubeconfig" "manifests") }}
    {{- fail (printf "flags.%s: the chart decides this" $name) }}
  {{- else if or (eq $name "peer-key-file") (and (eq $name "announce-ranges") $value (not $.Values.peers.enabled)) }}
    {{- fail (printf "flags.%s: use the value peers.enabled" $name) }}
  {{- else if eq $name "disabled" }}
    {{- /* --disabled=false would override the variable by which uninstalling cleans the nodes. */}}
    {{- if eq (toString $value) "true" }}
- --disabled
    {{- end }}
  {{- else if not (or (kindIs "invalid" $value) (eq $name "healthz-bind-address")) }}
- {{ printf "--%s=%s" $name (include "nearside.word" $value) | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Not 10256, where a kube-proxy would answer in the agent's stead. */}}
{{- define "nearside.probePort" }}10356{{ end }}

{{/* Takes the route. */}}
{{- define "nearside.probe" -}}
httpGet:
  host: 127.0.0.1
  port: {{ include "nearside.probePort" . }}
  path: {{ . }}
timeoutSeconds: 5
{{- end }}
