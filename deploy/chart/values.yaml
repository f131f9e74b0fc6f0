# kubernetes, k3s, openyurt or kubeedge. A preset, in presets/, fills in the values left empty here.
preset: kubernetes

# With openyurt and kubeedge, run only on the platform's edge nodes. False needs apiServer.
edgeOnly: true

# The API server's own URL, since its ClusterIP does not work before nearside does.
# Empty takes the preset's, or else asks the cluster.
apiServer: ""

# The container runtime's CRI socket on the nodes. Empty takes the preset's.
runtimeSocket: ""

# Flags of `nearside run`, without their dashes:
#   default-locality: [node, pool, any]
#   max-flows: 500000
flags: {}

# Whether the agents of a pool talk to each other, on UDP and TCP port 10357.
peers:
  # auto, true or false. With true, all nodes without a pool are peers too. With auto, they are
  # peers only if they share a subnet and there are at most 33 of them.
  enabled: auto
  # A Secret of your own, with the item `keys`. Empty has a Job make one.
  existingSecret: ""

# The controller writes the status of the LoadBalancer Services that the pools serve.
controller:
  enabled: true
  # Empty prefers a control-plane node. Keep it off nodes that could be stolen.
  nodeSelector: {}

image:
  # The name in the image archive. Change it when you push the image to a registry.
  repository: localhost/nearside
  # Empty takes the chart's version.
  tag: ""
  # Such as sha256:0123…, for an image in a registry. It is used instead of the tag.
  digest: ""
  # No pod goes to a node whose label kubernetes.io/arch is not one of these.
  architectures: [amd64, arm64, arm]
  pullPolicy: IfNotPresent
imagePullSecrets: []

# No limit: the kernel charges the maps to the pod, and an upgrade can hold two sets of them.
resources:
  requests:
    cpu: 10m
    memory: 48Mi

# Services keep working while an agent is replaced. Empty takes the preset's.
maxUnavailable: ""

# How long `helm uninstall` waits for every node to be clean. Keep it below Helm's --timeout.
uninstallTimeoutSeconds: 240

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
podLabels: {}

# These are added to the agents' pods, in the form that a pod's spec has them.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# A PodMonitor for the Prometheus Operator. It opens port 10249 on all of each node's addresses.
podMonitor:
  enabled: false
  # The labels by which your Prometheus selects its monitors.
  labels: {}
  # Such as 60s. Empty takes Prometheus's.
  interval: ""
