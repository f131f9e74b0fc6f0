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
