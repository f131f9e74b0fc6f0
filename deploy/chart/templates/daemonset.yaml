{{- $socket := include "nearside.setting" (list . "runtimeSocket") | trimPrefix "unix://" }}
{{- $unavailable := include "nearside.setting" (list . "maxUnavailable") }}
{{- $byOpenYurt := eq (include "nearside.setting" (list . "updater")) "openyurt" }}
{{- $healthz := get (.Values.flags | default dict) "healthz-bind-address" | default "[::]:10256" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nearside
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nearside.labels" . | nindent 4 }}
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
      # To move other pods' connected UDP sockets.
      hostPID: true
      # The cluster's DNS is a Service.
      dnsPolicy: Default
      # A Service named nearside would otherwise set variables that look like flags.
      enableServiceLinks: false
      {{- with merge (include "nearside.edgeLabel" . | fromYaml) (.Values.nodeSelector | default dict) }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "priorityClassName" "affinity" "tolerations" "imagePullSecrets" }}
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
              mountPath: /sys/fs/bpf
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
      volumes:
        {{- if .Values.peers.enabled }}
        - name: peers
          secret:
            secretName: {{ .Values.peers.existingSecret | default "nearside-peers" | quote }}
            defaultMode: 0400
            # The agent serves without the key, and finds it when the kubelet adds it.
            optional: true
        {{- end }}
        - name: bpf
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: cgroup
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        - name: state
          hostPath:
            path: /var/lib/nearside
            type: DirectoryOrCreate
        # The folder, because a restarted runtime makes a new socket.
        - name: runtime
          hostPath:
            path: {{ dir $socket | quote }}
            type: DirectoryOrCreate
