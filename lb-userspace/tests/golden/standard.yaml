apiVersion: v1
kind: Node
metadata:
  name: here
  labels: {topology.kubernetes.io/zone: north}
---
# Each family has its own slices, and only a first address counts.
apiVersion: v1
kind: Service
metadata: {name: dual}
spec: {clusterIP: 10.96.0.1, clusterIPs: [10.96.0.1, "fd00::1"], ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: dual, labels: {kubernetes.io/service-name: dual}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1, 10.1.0.99]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: dual-6, labels: {kubernetes.io/service-name: dual}}
addressType: IPv6
ports: [{port: 8080}]
endpoints:
  - {addresses: ["fd01::1"]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: dual-names, labels: {kubernetes.io/service-name: dual}}
addressType: FQDN
ports: [{port: 8080}]
endpoints:
  - {addresses: [example.com]}
---
# Ports join by name and protocol, slices merge, and targetPort is never read.
apiVersion: v1
kind: Service
metadata: {name: ports}
spec: {clusterIP: 10.96.0.2, ports: [{name: dns, port: 53, protocol: UDP, targetPort: 1}, {name: tcp, port: 53}, {name: sig, port: 53, protocol: SCTP}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: ports, labels: {kubernetes.io/service-name: ports}}
addressType: IPv4
ports: [{name: dns, port: 5354, protocol: UDP}, {name: tcp, port: 5353}, {name: sig, port: 1}]
endpoints:
  - {addresses: [10.1.0.2]}
  - {addresses: [10.1.0.1]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: ports-more, labels: {kubernetes.io/service-name: ports}}
addressType: IPv4
ports: [{name: dns, port: 5354, protocol: UDP}]
endpoints:
  - {addresses: [10.1.0.2]}
  - {addresses: [10.1.0.3]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: ports, namespace: other, labels: {kubernetes.io/service-name: ports}}
addressType: IPv4
ports: [{name: tcp, port: 5353}]
endpoints:
  - {addresses: [10.1.0.66]}
---
# Ready endpoints come before terminating ones.
apiVersion: v1
kind: Service
metadata: {name: ready}
spec: {clusterIP: 10.96.0.3, sessionAffinity: ClientIP, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: ready, labels: {kubernetes.io/service-name: ready}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], conditions: {}}
  - {addresses: [10.1.0.2], conditions: {ready: false}}
  - {addresses: [10.1.0.3], conditions: {ready: false, terminating: true}}
---
# With none ready, those that are serving and terminating are used, whatever their hints.
apiVersion: v1
kind: Service
metadata: {name: draining}
spec: {clusterIP: 10.96.0.4, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: draining, labels: {kubernetes.io/service-name: draining}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], conditions: {ready: false, terminating: true}, hints: {forZones: [{name: north}]}}
  - {addresses: [10.1.0.2], conditions: {ready: false, terminating: true}, hints: {forZones: [{name: south}]}}
  - {addresses: [10.1.0.3], conditions: {ready: false, serving: false, terminating: true}}
  - {addresses: [10.1.0.4], conditions: {ready: false, serving: true}}
---
# A Local policy beats annotations and hints, and prefers its own terminating endpoint.
apiVersion: v1
kind: Service
metadata: {name: local, annotations: {nearside/locality: any}}
spec: {clusterIP: 10.96.0.5, internalTrafficPolicy: Local, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: local, labels: {kubernetes.io/service-name: local}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here, conditions: {ready: false, terminating: true}}
  - {addresses: [10.1.0.2], nodeName: there, hints: {forZones: [{name: north}]}}
---
apiVersion: v1
kind: Service
metadata: {name: node-hints}
spec: {clusterIP: 10.96.0.6, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: node-hints, labels: {kubernetes.io/service-name: node-hints}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], hints: {forNodes: [{name: here}], forZones: [{name: north}]}}
  - {addresses: [10.1.0.2], hints: {forNodes: [{name: there}], forZones: [{name: north}]}}
---
# No node hint names this node, and the unready endpoint needs no hint.
apiVersion: v1
kind: Service
metadata: {name: zone-hints}
spec: {clusterIP: 10.96.0.7, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: zone-hints, labels: {kubernetes.io/service-name: zone-hints}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], hints: {forNodes: [{name: there}], forZones: [{name: north}]}}
  - {addresses: [10.1.0.2], hints: {forNodes: [{name: there}], forZones: [{name: south}]}}
  - {addresses: [10.1.0.3], conditions: {ready: false}}
---
apiVersion: v1
kind: Service
metadata: {name: partial-hints}
spec: {clusterIP: 10.96.0.8, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: partial-hints, labels: {kubernetes.io/service-name: partial-hints}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: there, hints: {forZones: [{name: north}]}}
  - {addresses: [10.1.0.2], nodeName: there}
---
apiVersion: v1
kind: Service
metadata: {name: foreign-hints}
spec: {clusterIP: 10.96.0.9, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: foreign-hints, labels: {kubernetes.io/service-name: foreign-hints}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: there, hints: {forZones: [{name: south}]}}
---
# Its only slice is marked headless.
apiVersion: v1
kind: Service
metadata: {name: empty}
spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: empty, labels: {kubernetes.io/service-name: empty, service.kubernetes.io/headless: ""}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1]}
---
# This and the next two are skipped.
apiVersion: v1
kind: Service
metadata: {name: headless}
spec: {clusterIP: None, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: alias}
spec: {type: ExternalName, externalName: example.com, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: other-proxy, labels: {service.kubernetes.io/service-proxy-name: other}}
spec: {clusterIP: 10.96.0.11, ports: [{port: 80}]}
