{{- $socket := include "nearside.setting" (list . "runtimeSocket") | trimPrefix "unix://" }}
{{- $unavailable := include "nearside.maxUnavailable" . }}
{{- $metrics := include "nearside.metricsAddress" . }}
{{- $byOpenYurt := eq (include "nearside.setting" (list . "updater")) "openyurt" }}
{{- $healthz := get (.Values.flags | default dict) "healthz-bind-address" | default "[::]:10256" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nearside
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nearside.labels" . | nindent 4 }}
    app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
  {{- if $byOpenYurt }}
  annotations:
    apps.openyurt.io/update-strategy: AdvancedRollingUpdate
    apps.openyurt.io/max-unavailable: {{ quote $unavailable }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "nearside.labels" . | nindent 6 }}
  minReadySeconds: 5
  updateStrategy:
    {{- if $byOpenYurt }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ $unavailable }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "nearside.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: nearside
      hostNetwork: true
      # The agent needs this to move other pods' connected UDP sockets.
      hostPID: true
      # The cluster's DNS is a Service.
      dnsPolicy: Default
      # A Service named nearside would otherwise set variables that look like flags.
      enableServiceLinks: false
      {{- with merge (include "nearside.edgeLabel" . | fromYaml) (.Values.nodeSelector | default dict) }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "nearside.affinity" (list . .Values.affinity) | nindent 6 }}
      {{- range $key := list "priorityClassName" "tolerations" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: nearside
          {{- include "nearside.image" . | nindent 10 }}
          args:
            {{- include "nearside.args" . | nindent 12 }}
          env:
            - name: NEARSIDE_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NEARSIDE_API_SERVER
              value: {{ include "nearside.apiServer" . | quote }}
            - name: NEARSIDE_RUNTIME_SOCKET
              value: {{ printf "/run/runtime/%s" (base $socket) | quote }}
            - name: NEARSIDE_HEALTHZ_BIND_ADDRESS
              value: "{{ include "nearside.word" $healthz }},127.0.0.1:{{ include "nearside.probePort" . }}"
          {{- if .Values.peers.enabled }}
            - name: NEARSIDE_PEER_KEY_FILE
              value: /run/peers/keys
          {{- end }}
          {{- if eq (toString .Values.peers.enabled) "auto" }}
            - name: NEARSIDE_PEERS_WITHOUT_POOL
              value: nearby
          {{- end }}
          {{- range .Values.extraEnv }}
            {{- /* Flags also go to the controller, and uninstalling sets a variable of its own. */}}
            {{- if hasPrefix "NEARSIDE_" .name }}
              {{- fail (printf "extraEnv: instead of %s, use the value flags" .name) }}
            {{- end }}
            {{- list . | toYaml | nindent 12 }}
          {{- end }}
          {{- if $metrics }}
            - name: NEARSIDE_METRICS_BIND_ADDRESS
              value: {{ quote $metrics }}
            # The dashboard and the alerts rank the pools by this label.
            - name: NEARSIDE_METRICS_NAMES
              value: pool
          ports:
            - name: metrics
              containerPort: {{ splitList ":" $metrics | last }}
          {{- end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            {{- include "nearside.probe" "/livez" | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            {{- include "nearside.probe" "/livez" | nindent 12 }}
            periodSeconds: 20
          readinessProbe:
            {{- include "nearside.probe" "/readyz" | nindent 12 }}
            periodSeconds: 5
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - name: bpf
              mountPath: /sys/fs
            - name: cgroup
              mountPath: /sys/fs/cgroup
              readOnly: true
            - name: state
              mountPath: /var/lib/nearside
            - name: runtime
              mountPath: /run/runtime
              readOnly: true
            {{- if .Values.peers.enabled }}
            - name: peers
              mountPath: /run/peers
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if .Values.peers.enabled }}
        - name: peers
          secret:
            secretName: {{ .Values.peers.existingSecret | default "nearside-peers" | quote }}
            defaultMode: 0400
            # The agent serves without the key, and finds it when the kubelet adds it.
            optional: true
        {{- end }}
        # A kernel without BPF has no /sys/fs/bpf. A pod that asked for that folder could never start
        # there, not even to report that its node is clean.
        - name: bpf
          hostPath:
            path: /sys/fs
            type: Directory
        - name: cgroup
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        - name: state
          hostPath:
            path: /var/lib/nearside
            type: DirectoryOrCreate
        # The whole folder is mounted, because a restarted runtime makes a new socket.
        - name: runtime
          hostPath:
            path: {{ dir $socket | quote }}
            type: DirectoryOrCreate
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
