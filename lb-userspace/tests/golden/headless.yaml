apiVersion: v1
kind: Node
metadata: {name: here}
---
apiVersion: v1
kind: Service
metadata: {name: mapped}
spec:
  clusterIP: None
  ports: [{name: a, port: 12345}, {name: same, port: 81}, {name: busy, port: 9000}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: mapped
  labels: {kubernetes.io/service-name: mapped, service.kubernetes.io/headless: ""}
addressType: IPv4
ports: [{name: a, port: 80}, {name: same, port: 81}, {name: busy, port: 82}]
endpoints:
  - {addresses: [10.0.0.11]}
  - {addresses: [10.0.0.12], conditions: {ready: false}}
---
# Its backend is where `mapped` wants a frontend.
apiVersion: v1
kind: Service
metadata: {name: plain}
spec: {clusterIP: 10.96.0.2, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: plain, labels: {kubernetes.io/service-name: plain}}
addressType: IPv4
ports: [{port: 9000}]
endpoints: [{addresses: [10.0.0.11]}]
---
apiVersion: v1
kind: Service
metadata: {name: unlisted, namespace: other}
spec: {clusterIP: None, ports: [{port: 22}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: unlisted, namespace: other, labels: {kubernetes.io/service-name: unlisted}}
addressType: IPv4
ports: [{port: 2222}]
endpoints: [{addresses: [10.0.0.11]}]
