apiVersion: v1
kind: Node
metadata: {name: here}
---
apiVersion: v1
kind: Service
metadata: {name: open}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.1
  # The policy is for the ClusterIP alone, and the Service has no IPv6.
  internalTrafficPolicy: Local
  externalIPs: [192.0.2.1, 198.51.100.1, "2001:db8::1"]
  ports: [{port: 80, nodePort: 30080}]
status:
  loadBalancer:
    ingress: [{ip: 192.0.2.2}, {ip: 192.0.2.3, ipMode: Proxy}, {hostname: example.com}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: open, labels: {kubernetes.io/service-name: open}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [10.1.0.2], nodeName: there}]
---
apiVersion: v1
kind: Service
metadata: {name: kubernetes}
spec: {type: NodePort, clusterIP: 10.96.0.2, externalTrafficPolicy: Local, ports: [{port: 443, nodePort: 30443}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
ports: [{port: 6443}]
endpoints: [{addresses: [192.0.2.9], nodeName: here}, {addresses: [192.0.2.10], nodeName: there}]
---
apiVersion: v1
kind: Service
metadata: {name: a-thief}
spec:
  clusterIP: 10.96.0.3
  externalIPs: [10.96.0.1, 192.0.2.9, 127.0.0.1]
  ports: [{port: 6443}]
---
apiVersion: v1
kind: Service
metadata: {name: trial, labels: {service.kubernetes.io/service-proxy-name: nearside}}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.4
  loadBalancerSourceRanges: [10.0.0.1/8]
  ports: [{port: 80}]
status: {loadBalancer: {ingress: [{ip: 192.0.2.4}]}}
---
apiVersion: v1
kind: Service
metadata:
  name: site
  annotations:
    nearside/addresses: "192.0.2.240,  192.0.2.241 192.0.2.242/28, 2001:db8::f0, 10.96.0.240"
spec: {clusterIP: 10.96.0.240, ports: [{port: 80}]}
