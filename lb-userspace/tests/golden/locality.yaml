apiVersion: v1
kind: Node
metadata:
  name: here
  labels: {nearside/pool: shop, topology.kubernetes.io/zone: north, x.io/Rack: "7"}
---
apiVersion: v1
kind: Node
metadata:
  name: same-pool
  labels: {apps.openyurt.io/desired-nodepool: shop, topology.kubernetes.io/zone: south}
---
# The first pool label that a node has counts.
apiVersion: v1
kind: Node
metadata:
  name: same-zone
  labels: {nearside/pool: plant, apps.openyurt.io/nodepool: shop, topology.kubernetes.io/zone: north}
---
apiVersion: v1
kind: Node
metadata:
  name: same-rack
  labels: {x.io/Rack: "7"}
---
apiVersion: v1
kind: Node
metadata:
  name: alone
  labels: {}
---
apiVersion: v1
kind: Service
metadata: {name: nearest, annotations: {nearside/locality: "node,pool,any"}}
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: nearest, labels: {kubernetes.io/service-name: nearest}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
  - {addresses: [10.1.0.4], nodeName: same-rack}
  - {addresses: [10.1.0.5], nodeName: unknown, zone: north}
  - {addresses: [10.1.0.6], nodeName: alone}
---
apiVersion: v1
kind: Service
metadata: {name: next-tier, annotations: {nearside/locality: " Node , POOL,any"}}
spec: {clusterIP: 10.96.0.2, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: next-tier, labels: {kubernetes.io/service-name: next-tier}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
  - {addresses: [10.1.0.4], nodeName: same-rack}
  - {addresses: [10.1.0.5], nodeName: unknown, zone: north}
  - {addresses: [10.1.0.6], nodeName: alone}
---
apiVersion: v1
kind: Service
metadata: {name: last-tier, annotations: {nearside/locality: "node,pool,cluster"}}
spec: {clusterIP: 10.96.0.3, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: last-tier, labels: {kubernetes.io/service-name: last-tier}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.3], nodeName: same-zone}
  - {addresses: [10.1.0.4], nodeName: same-rack}
  - {addresses: [10.1.0.5], nodeName: unknown, zone: north}
---
apiVersion: v1
kind: Service
metadata: {name: strict, annotations: {nearside/locality: pool}}
spec: {clusterIP: 10.96.0.4, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: strict, labels: {kubernetes.io/service-name: strict}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.3], nodeName: same-zone}
  - {addresses: [10.1.0.4], nodeName: same-rack}
  - {addresses: [10.1.0.5], nodeName: unknown, zone: north}
  - {addresses: [10.1.0.6], nodeName: alone}
---
apiVersion: v1
kind: Service
metadata: {name: zone, annotations: {nearside/locality: zone}}
spec: {clusterIP: 10.96.0.5, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: zone, labels: {kubernetes.io/service-name: zone}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
  - {addresses: [10.1.0.4], nodeName: same-rack}
  - {addresses: [10.1.0.5], nodeName: unknown, zone: north}
  - {addresses: [10.1.0.6], nodeName: alone}
---
apiVersion: v1
kind: Service
metadata: {name: label, annotations: {nearside/locality: x.io/rack}}
spec: {clusterIP: 10.96.0.6, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: label, labels: {kubernetes.io/service-name: label}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
  - {addresses: [10.1.0.4], nodeName: same-rack}
  - {addresses: [10.1.0.5], nodeName: unknown, zone: north}
  - {addresses: [10.1.0.6], nodeName: alone}
---
apiVersion: v1
kind: Service
metadata: {name: ready-first, annotations: {nearside/locality: "node,pool"}}
spec: {clusterIP: 10.96.0.7, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: ready-first, labels: {kubernetes.io/service-name: ready-first}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here, conditions: {ready: false, terminating: true}}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
---
apiVersion: v1
kind: Service
metadata: {name: strict-draining, annotations: {nearside/locality: "node,pool"}}
spec: {clusterIP: 10.96.0.8, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: strict-draining, labels: {kubernetes.io/service-name: strict-draining}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.2], nodeName: same-pool, conditions: {ready: false, terminating: true}}
  - {addresses: [10.1.0.3], nodeName: same-zone}
---
apiVersion: v1
kind: Service
metadata: {name: yurt-host, annotations: {openyurt.io/topologyKeys: kubernetes.io/hostname}}
spec: {clusterIP: 10.96.0.9, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: yurt-host, labels: {kubernetes.io/service-name: yurt-host}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
---
apiVersion: v1
kind: Service
metadata: {name: yurt-pool, annotations: {openyurt.io/topologyKeys: openyurt.io/nodepool}}
spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: yurt-pool, labels: {kubernetes.io/service-name: yurt-pool}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
  - {addresses: [10.1.0.4], nodeName: same-rack}
---
apiVersion: v1
kind: Service
metadata: {name: yurt-zone, annotations: {openyurt.io/topologyKeys: kubernetes.io/zone}}
spec: {clusterIP: 10.96.0.11, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: yurt-zone, labels: {kubernetes.io/service-name: yurt-zone}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
---
apiVersion: v1
kind: Service
metadata: {name: ours-first, annotations: {nearside/locality: any, openyurt.io/topologyKeys: kubernetes.io/hostname}}
spec: {clusterIP: 10.96.0.12, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: ours-first, labels: {kubernetes.io/service-name: ours-first}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
---
apiVersion: v1
kind: Service
metadata: {name: over-hints, annotations: {openyurt.io/topologyKeys: kubernetes.io/hostname}}
spec: {clusterIP: 10.96.0.13, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: over-hints, labels: {kubernetes.io/service-name: over-hints}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here, hints: {forZones: [{name: south}]}}
  - {addresses: [10.1.0.2], nodeName: same-pool, hints: {forZones: [{name: north}]}}
---
apiVersion: v1
kind: Service
metadata: {name: blank, annotations: {nearside/locality: ""}}
spec: {clusterIP: 10.96.0.14, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: blank, labels: {kubernetes.io/service-name: blank}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: here}
  - {addresses: [10.1.0.2], nodeName: same-pool}
  - {addresses: [10.1.0.3], nodeName: same-zone}
---
apiVersion: v1
kind: Service
metadata: {name: kubernetes}
spec: {clusterIP: 10.96.0.15, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.3], nodeName: same-zone}
---
apiVersion: v1
kind: Service
metadata: {name: unplaced}
spec: {clusterIP: 10.96.0.16, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: unplaced, labels: {kubernetes.io/service-name: unplaced}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.7]}
