# Rendered from deploy/chart by `UPDATE_GOLDEN=1 cargo xtask test --deploy`.
# Replace the API server's address everywhere before you apply it. To remove it, follow
# docs/install.md: deleting it leaves the programs on every node.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearside-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nearside-controller
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearside-peer-key
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nearside-peer-key
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearside
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nearside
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
kind: ClusterRole
metadata:
  name: nearside
  labels:
    app.kubernetes.io/name: nearside
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [multicluster.x-k8s.io]
    resources: [serviceimports]
    verbs: [list, watch]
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
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nearside
  labels:
    app.kubernetes.io/name: nearside
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nearside
subjects:
  - kind: ServiceAccount
    name: nearside
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nearside-peer-key
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nearside-peer-key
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
  name: nearside-peer-key
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nearside-peer-key
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nearside-peer-key
subjects:
  - kind: ServiceAccount
    name: nearside-peer-key
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nearside
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nearside
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nearside
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearside
    spec:
      serviceAccountName: nearside
      hostNetwork: true
      # The agent needs this to move other pods' connected UDP sockets.
      hostPID: true
      # The cluster's DNS is a Service.
      dnsPolicy: Default
      # A Service named nearside would otherwise set variables that look like flags.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
                - arm
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
        - name: nearside
          image: "localhost/nearside:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
          env:
            - name: NEARSIDE_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NEARSIDE_API_SERVER
              value: "https://api-server.invalid"
            - name: NEARSIDE_RUNTIME_SOCKET
              value: "/run/runtime/containerd.sock"
            - name: NEARSIDE_HEALTHZ_BIND_ADDRESS
              value: "[::]:10256,127.0.0.1:10356"
            - name: NEARSIDE_PEER_KEY_FILE
              value: /run/peers/keys
            - name: NEARSIDE_PEERS_WITHOUT_POOL
              value: nearby
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet:
              host: 127.0.0.1
              port: 10356
              path: /livez
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet:
              host: 127.0.0.1
              port: 10356
              path: /livez
            timeoutSeconds: 5
            periodSeconds: 20
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              port: 10356
              path: /readyz
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 48Mi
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
            - name: peers
              mountPath: /run/peers
              readOnly: true
      volumes:
        - name: peers
          secret:
            secretName: "nearside-peers"
            defaultMode: 0400
            # The agent serves without the key, and finds it when the kubelet adds it.
            optional: true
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
            path: "/run/containerd"
            type: DirectoryOrCreate
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nearside-controller
  namespace: kube-system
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
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - preference:
              matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: Exists
            weight: 100
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
                - arm
      dnsPolicy: Default
      enableServiceLinks: false
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - key: node-role.kubernetes.io/control-plane
        operator: Exists
      - key: node.kubernetes.io/not-ready
        operator: Exists
      - key: CriticalAddonsOnly
        operator: Exists
      containers:
        - name: controller
          image: "localhost/nearside:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - "--api-server=https://api-server.invalid"
          resources:
            requests:
              cpu: 5m
              memory: 24Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod cannot be changed, so each version of it has a name of its own.
  name: nearside-peer-key-f55dd3f3
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nearside-peer-key
  annotations:
    # Each sync runs the Job again, in case the Secret has gone.
    argocd.argoproj.io/sync-options: Force=true,Replace=true
spec:
  # This outlasts days without the API server.
  backoffLimit: 1000
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearside-peer-key
    spec:
      serviceAccountName: nearside-peer-key
      restartPolicy: OnFailure
      # The Job needs no Service, and reaches the API server as the agents do. Where they run on
      # edge nodes only, it runs in the cloud and uses the ClusterIP.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
                - arm
      # A pod that tolerated every taint could be sent to a node that is offline.
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: node.kubernetes.io/not-ready
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
      containers:
        - name: create-peer-key
          image: "localhost/nearside:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - create-peer-key
            - --secret=kube-system/nearside-peers
            - "--api-server=https://api-server.invalid"
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
