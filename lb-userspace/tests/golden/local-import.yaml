apiVersion: v1
kind: Node
metadata: {name: here}
---
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceImport
metadata: {name: logs}
spec: {type: ClusterSetIP, ips: [10.112.0.1, "fd00:70::1"], internalTrafficPolicy: Local, ports: [{port: 80}]}
---
# A controller has derived this Service from the import, for IPv6 only.
apiVersion: v1
kind: Service
metadata: {name: derived}
spec: {clusterIP: "fd00:70::1", ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: east
  labels: {multicluster.kubernetes.io/service-name: logs, multicluster.kubernetes.io/source-cluster: east}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [10.1.0.1], nodeName: here}, {addresses: [10.1.0.2], nodeName: there}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: west
  labels:
    kubernetes.io/service-name: derived
    multicluster.kubernetes.io/service-name: logs
    multicluster.kubernetes.io/source-cluster: west
addressType: IPv6
ports: [{port: 8080}]
endpoints: [{addresses: ["fd00:2::1"], nodeName: here}]
