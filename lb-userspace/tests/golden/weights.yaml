apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Node, metadata: {name: here, labels: {nearside/pool: shop}}}
- {apiVersion: v1, kind: Node, metadata: {name: board, labels: {nearside/pool: shop, nearside/weight: "25"}}}
- {apiVersion: v1, kind: Node, metadata: {name: server, labels: {nearside/pool: shop}}}
- {apiVersion: v1, kind: Node, metadata: {name: drained, labels: {nearside/pool: shop, nearside/weight: "0"}}}
- {apiVersion: v1, kind: Node, metadata: {name: far, labels: {nearside/weight: "1001"}, annotations: {nearside/weight: "5"}}}

- apiVersion: v1
  kind: Service
  metadata: {name: by-node}
  spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: by-node-0, labels: {kubernetes.io/service-name: by-node}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.2], nodeName: board}
  - {addresses: [10.0.0.3], nodeName: server}
  - {addresses: [10.0.0.4], nodeName: drained}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: canary, annotations: {nearside/balance: Client-Hash}}
  spec: {clusterIP: 10.96.0.2, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: canary-0, labels: {kubernetes.io/service-name: canary}, annotations: {nearside/weight: 95}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: canary-1, labels: {kubernetes.io/service-name: canary}, annotations: {nearside/weight: " 20 "}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.2], nodeName: board}

- apiVersion: v1
  kind: Service
  metadata: {name: listed-twice}
  spec: {clusterIP: 10.96.0.3, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: listed-twice-0, labels: {kubernetes.io/service-name: listed-twice}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.3], nodeName: server}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: listed-twice-1, labels: {kubernetes.io/service-name: listed-twice}, annotations: {nearside/weight: "0"}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.3], nodeName: server}

- apiVersion: v1
  kind: Service
  metadata: {name: spills, annotations: {nearside/locality: "node=70,pool,any"}}
  spec: {clusterIP: 10.96.0.4, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: spills-0, labels: {kubernetes.io/service-name: spills}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.2], nodeName: board}
  - {addresses: [10.0.0.3], nodeName: server}
  - {addresses: [10.0.0.4], nodeName: drained}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: three-tiers, annotations: {nearside/locality: "Node = 50%, pool=30, any=20,"}}
  spec: {clusterIP: 10.96.0.5, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: three-tiers-0, labels: {kubernetes.io/service-name: three-tiers}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.2], nodeName: board}
  - {addresses: [10.0.0.3], nodeName: server}
  - {addresses: [10.0.0.4], nodeName: drained}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: empty-tier, annotations: {nearside/locality: "node=50,pool=30,any"}}
  spec: {clusterIP: 10.96.0.6, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: empty-tier-0, labels: {kubernetes.io/service-name: empty-tier}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.3], nodeName: server}
  - {addresses: [10.0.0.4], nodeName: drained}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: no-later-tier, annotations: {nearside/locality: "node=70,pool"}}
  spec: {clusterIP: 10.96.0.7, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: no-later-tier-0, labels: {kubernetes.io/service-name: no-later-tier}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.4], nodeName: drained}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: standby, annotations: {nearside/locality: "node=0,pool"}}
  spec: {clusterIP: 10.96.0.8, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: standby-0, labels: {kubernetes.io/service-name: standby}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.3], nodeName: server}

- apiVersion: v1
  kind: Service
  metadata: {name: repeated-tier, annotations: {nearside/locality: "node=70,node,any"}}
  spec: {clusterIP: 10.96.0.9, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: repeated-tier-0, labels: {kubernetes.io/service-name: repeated-tier}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: drained-tier, annotations: {nearside/locality: "pool,any"}}
  spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: drained-tier-0, labels: {kubernetes.io/service-name: drained-tier}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.4], nodeName: drained}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: local-policy, annotations: {nearside/locality: "node=70,any"}}
  spec: {clusterIP: 10.96.0.11, ports: [{port: 80}], internalTrafficPolicy: Local}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: local-policy-0, labels: {kubernetes.io/service-name: local-policy}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.2], nodeName: board}
  - {addresses: [10.0.0.3], nodeName: server}
  - {addresses: [10.0.0.4], nodeName: drained}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: short-of-100, annotations: {nearside/locality: "node=70,any=20"}}
  spec: {clusterIP: 10.96.0.12, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: short-of-100-0, labels: {kubernetes.io/service-name: short-of-100}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: over-100, annotations: {nearside/locality: "node=70,pool=40,any"}}
  spec: {clusterIP: 10.96.0.13, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: over-100-0, labels: {kubernetes.io/service-name: over-100}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
  - {addresses: [10.0.0.3], nodeName: server}
  - {addresses: [10.0.0.5], nodeName: far}

- apiVersion: v1
  kind: Service
  metadata: {name: typos, annotations: {nearside/locality: "pool=7O,any", nearside/balance: hash, nearside/weight: "5"}}
  spec: {clusterIP: 10.96.0.14, ports: [{port: 80}]}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: typos-0, labels: {kubernetes.io/service-name: typos}, annotations: {nearside/weight: 5%}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.1], nodeName: here}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: typos-1, labels: {kubernetes.io/service-name: typos}, annotations: {nearside/weight: -1}}
  addressType: IPv4
  ports: [{port: 80}]
  endpoints:
  - {addresses: [10.0.0.3], nodeName: server}
  - {addresses: [10.0.0.5], nodeName: far}
