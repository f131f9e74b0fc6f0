# In a cluster, Kubernetes writes these from the pods. Without one, you do.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - addresses: [10.244.1.2]
    nodeName: shop-1
  - addresses: [10.244.2.2]
    nodeName: shop-2
  - addresses: [10.244.3.2]
    nodeName: plant-1
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: till
  labels:
    kubernetes.io/service-name: till
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - addresses: [10.244.1.2]
    nodeName: shop-1
  - addresses: [10.244.2.2]
    nodeName: shop-2
  - addresses: [10.244.3.2]
    nodeName: plant-1
