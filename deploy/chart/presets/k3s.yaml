# On a server this is the API server itself. On an agent it is k3s's balancer over all servers.
apiServer: https://127.0.0.1:6444
# k3s listens here instead if the first of its Service ranges is IPv6.
apiServerIPv6: https://[::1]:6444
runtimeSocket: /run/k3s/containerd/containerd.sock
maxUnavailable: 25%
