# kubernetes or k3s. A preset, in presets/, gives apiServer and runtimeSocket their defaults.
preset: kubernetes

# The API server's own URL, since its ClusterIP does not work before nearside does.
# Empty takes the preset's, or else asks the cluster.
apiServer: ""

# The container runtime's CRI socket on the nodes. Empty takes the preset's.
runtimeSocket: ""

# Flags of `nearside run`, without their dashes:
#   default-locality: [node, pool, any]
#   max-flows: 50000
flags: {}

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

# Services keep working while an agent is replaced. Nodes that are offline count against this.
maxUnavailable: 25%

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
