{{/* A node has room for one agent, so names do not depend on the release's. */}}
{{- define "nearside.labels" -}}
app.kubernetes.io/name: nearside
{{- end }}

{{- define "nearside.image" -}}
{{- $version := printf ":%s" (.Values.image.tag | default .Chart.AppVersion) }}
{{- with .Values.image.digest }}{{ $version = printf "@%s" . }}{{ end -}}
image: {{ print .Values.image.repository $version | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/*
Takes (list $ AFFINITY), and narrows that affinity to the nodes that can run the image. A pod on any
other node would never be ready, and so would hold up every update and the uninstall.
*/}}
{{- define "nearside.affinity" -}}
{{- $affinity := last . | default dict | deepCopy }}
{{- /* `helm upgrade --reuse-values` leaves out the values that the earlier chart lacked. */}}
{{- $architectures := (first .).Values.image.architectures | default (list "amd64" "arm64" "arm") }}
{{- $runs := dict "key" "kubernetes.io/arch" "operator" "In" "values" $architectures }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $ofNodes := $affinity.nodeAffinity | default dict }}
{{- $terms := (get $ofNodes $required | default dict).nodeSelectorTerms }}
{{- /* A node needs to match only one term, so each gets the condition. An empty one matches none. */}}
{{- range $term := compact ($terms | default list) }}
  {{- $_ := set $term "matchExpressions" (append ($term.matchExpressions | default list) $runs) }}
{{- end }}
{{- $terms = $terms | default (list (dict "matchExpressions" (list $runs))) }}
{{- $_ := set $ofNodes $required (dict "nodeSelectorTerms" $terms) }}
{{- dict "affinity" (set $affinity "nodeAffinity" $ofNodes) | toYaml }}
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
{{- $key := "apiServer" }}
{{- if and (not .Values.apiServer) (include "nearside.setting" (list . "apiServerIPv6")) }}
  {{- /* This Service's address is of the first family in the cluster's Service range. */}}
  {{- if lookup "v1" "Service" "default" "kubernetes" | dig "spec" "clusterIP" "" | contains ":" }}
    {{- $key = "apiServerIPv6" }}
  {{- end }}
{{- end }}
{{- include "nearside.setting" (list . $key)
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

{{/* Takes (list $ NAME VALUE), and fails unless the agent would accept that name and that choice. */}}
{{- define "nearside.checkFlag" -}}
{{- $name := index . 1 }}
{{- $word := include "nearside.word" (last .) }}
{{- $known := (first .).Files.Get "flags.yaml" | fromYaml }}
{{- if not (hasKey $known $name) }}
  {{- fail (printf "flags.%s: there is no such flag; the flags are %s" $name (keys $known | sortAlpha | join ", ")) }}
{{- end }}
{{- $choices := get $known $name }}
{{- /* The kubelet replaces $(NAME) with a variable of extraEnv. */}}
{{- if and $choices (not (or (has $word $choices) (contains "$(" $word))) }}
  {{- fail (printf "flags.%s: %s is not one of %s" $name $word (toJson $choices)) }}
{{- end }}
{{- end }}

{{- define "nearside.args" -}}
- run
{{- range $name, $value := .Values.flags }}
  {{- if not (kindIs "invalid" $value) }}{{ include "nearside.checkFlag" (list $ $name $value) }}{{ end }}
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

{{/*
Since 0.2.0, a node's eBPF programs answer for its pool's addresses while its agent is replaced. Under
0.1.0, whose DaemonSet has no version label, only the agent did, so those agents go one at a time.
That holds until the last of them is replaced, even if the upgrade is run again.
*/}}
{{- define "nearside.maxUnavailable" -}}
{{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace "nearside" }}
{{- $version := dig "metadata" "labels" "app.kubernetes.io/version" "" $running }}
{{- $pace := dig "spec" "updateStrategy" "rollingUpdate" "maxUnavailable" "" $running | default (dig "metadata" "annotations" "apps.openyurt.io/max-unavailable" "" $running) | toString }}
{{- $isUnfinished := lt (dig "status" "updatedNumberScheduled" 0 $running | int) (dig "status" "desiredNumberScheduled" 0 $running | int) }}
{{- $hasOldAgents := or (not $version) (and (eq $pace "1") $isUnfinished) }}
{{- if and (not .Values.maxUnavailable) $hasOldAgents (toJson $running | contains "--announce-ranges=") }}1
{{- else }}{{ include "nearside.setting" (list . "maxUnavailable") }}
{{- end }}
{{- end }}

{{/* The address at which Prometheus scrapes the agents, or nothing without a PodMonitor. */}}
{{- define "nearside.metricsAddress" -}}
{{- if (.Values.podMonitor | default dict).enabled }}
  {{- $address := get (.Values.flags | default dict) "metrics-bind-address" | default "[::]:10249" | toString }}
  {{- if or (regexMatch `^(127\.|\[::1\])` $address) (not (regexMatch ":[1-9][0-9]*$" $address)) }}
    {{- fail (printf "podMonitor.enabled: Prometheus cannot reach flags.metrics-bind-address=%s" $address) }}
  {{- end }}
  {{- $address }}
{{- end }}
{{- end }}

{{/* Not 10256, where a kube-proxy would answer in the agent's stead. */}}
{{- define "nearside.probePort" }}10356{{ end }}

{{/* Takes the probe's HTTP path. */}}
{{- define "nearside.probe" -}}
httpGet:
  host: 127.0.0.1
  port: {{ include "nearside.probePort" . }}
  path: {{ . }}
timeoutSeconds: 5
{{- end }}
