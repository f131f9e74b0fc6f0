runtimeSocket: /run/containerd/containerd.sock
