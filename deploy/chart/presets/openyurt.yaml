# YurtHub, on the node.
apiServer: http://127.0.0.1:10261
runtimeSocket: /run/containerd/containerd.sock
edgeLabel:
  openyurt.io/is-edge-worker: "true"
# yurt-manager replaces the pods, and leaves nodes that are not ready out of the count.
maxUnavailable: 25%
updater: openyurt
