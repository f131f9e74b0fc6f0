runtimeSocket: /run/containerd/containerd.sock
maxUnavailable: 25%
