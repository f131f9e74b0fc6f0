# MetaServer, on the node. templates/kubeedge.yaml grants what CloudCore needs to feed it.
apiServer: http://127.0.0.1:10550
runtimeSocket: /run/containerd/containerd.sock
edgeLabel:
  node-role.kubernetes.io/edge: ""
# Nodes that are offline count as unavailable, so any lower figure can stall an update.
maxUnavailable: 100%
