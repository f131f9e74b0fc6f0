# What a multi-cluster controller writes in the cluster `east`, with the annotation added.
# Both clusters have a node named n1. Try:
#   nearside plan --node-name n1 --cluster-name east --manifests examples/two-clusters
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceImport
metadata:
  name: orders
  namespace: default
  annotations:
    nearside/locality: cluster,any
spec:
  type: ClusterSetIP
  ips: [10.112.0.1]
  ports:
    - {name: http, port: 80, protocol: TCP}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: orders-east
  namespace: default
  labels:
    multicluster.kubernetes.io/service-name: orders
    multicluster.kubernetes.io/source-cluster: east
addressType: IPv4
ports:
  - {name: http, port: 8080, protocol: TCP}
endpoints:
  - {addresses: [10.244.2.2], nodeName: n2}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: orders-west
  namespace: default
  labels:
    multicluster.kubernetes.io/service-name: orders
    multicluster.kubernetes.io/source-cluster: west
addressType: IPv4
ports:
  - {name: http, port: 8080, protocol: TCP}
endpoints:
  - {addresses: [10.244.3.2], nodeName: n1}
