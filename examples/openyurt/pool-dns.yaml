# CoreDNS on the nodes labelled example.com/dns, and each pool asks only its own.
# It uses the ServiceAccount and the ConfigMap that kubeadm makes for CoreDNS.
apiVersion: v1
kind: Service
metadata:
  name: kube-dns
  namespace: kube-system
  annotations:
    openyurt.io/topologyKeys: openyurt.io/nodepool
spec:
  clusterIP: 10.96.0.10
  selector: {k8s-app: kube-dns}
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53, protocol: TCP}
---
# A Prometheus in the cloud uses this Service to reach every pool's CoreDNS.
apiVersion: v1
kind: Service
metadata: {name: kube-dns-metrics, namespace: kube-system}
spec:
  clusterIP: 10.96.0.11
  selector: {k8s-app: kube-dns}
  ports:
    - {name: metrics, port: 9153, protocol: TCP}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: coredns, namespace: kube-system}
spec:
  selector:
    matchLabels: {k8s-app: kube-dns}
  template:
    metadata:
      labels: {k8s-app: kube-dns}
    spec:
      serviceAccountName: coredns
      dnsPolicy: Default
      nodeSelector:
        example.com/dns: "true"
      tolerations:
        - operator: Exists
      containers:
        - name: coredns
          image: coredns/coredns:1.11.3
          args: [-conf, /etc/coredns/Corefile]
          volumeMounts:
            - {name: config, mountPath: /etc/coredns}
      volumes:
        - name: config
          configMap: {name: coredns}
