apiVersion: v1
kind: Node
metadata:
  name: here
  labels: {node-role.kubernetes.io/edge: }
---
apiVersion: v1
kind: Node
metadata:
  name: numbered
  labels: {nearside/pool: 12}
---
apiVersion: v1
kind: Service
metadata: {name: fine, annotations: {prometheus.io/port: 9153}}
spec: {clusterIP: 10.96.011.012, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: fine, labels: {kubernetes.io/service-name: fine}}
addressType: IPv4
ports: [{port: 8080}, {name: x, port: 70000}]
endpoints:
  - {addresses: [10.1.0.01]}
  - {addresses: [garbage]}
  - {addresses: ["fd00::1"]}
  - {addresses: [127.0.0.1]}
  - {addresses: [], nodeName: here}
  - {addresses: [10.1.0.2], nodename: here}
---
apiVersion: v1
kind: Service
metadata: {name: placeholder, namespace: kube-system}
spec: {clusterIP: __dns-ip__, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: no-address}
spec: {ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: no-ports}
spec: {clusterIP: 10.96.0.2, ports: []}
---
apiVersion: v1
kind: Service
metadata: {name: quoted-port}
spec: {clusterIP: 10.96.0.3, ports: [{port: "80"}]}
---
apiVersion: v1
kind: Service
metadata: {name: lower-case}
spec: {clusterIP: 10.96.0.4, ports: [{port: 80, protocol: udp}]}
---
apiVersion: v1
kind: Service
metadata: {name: twice}
spec: {clusterIP: 10.96.0.5, ports: [{name: a, port: 80}, {name: b, port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: policy}
spec: {clusterIP: 10.96.0.6, internalTrafficPolicy: local, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: two-of-a-family}
spec: {clusterIPs: [10.96.0.7, 10.96.0.8], ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: timeout}
spec: {clusterIP: 10.96.0.9, sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 0}}, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: typo, annotations: {nearside/locality: "pol,node"}}
spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: typo, labels: {kubernetes.io/service-name: typo}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.1.0.1], nodeName: there}
---
apiVersion: v1
kind: Service
metadata: {name: yurt-typo, annotations: {openyurt.io/topologyKeys: nodepool}}
spec: {clusterIP: 10.96.0.11, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: key-typo, annotations: {nearside/localty: pool}}
spec: {clusterIP: 10.96.0.12, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: thief}
spec: {clusterIP: 10.96.11.12, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: "evil\e[2J\nname"}
spec: {clusterIP: 10.96.0.13, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1beta1
kind: EndpointSlice
metadata: {name: old}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: orphan}
addressType: IPv4
---
apiVersion: v1
kind: service
metadata: {name: small}
---
apiVersion: v1
kind: Endpoints
metadata: {name: fine}
---
just: a map
---
apiVersion: v1
kind: Node
metadata: {name: dotted, labels: {nearside/pool: shop.}}
---
apiVersion: v1
kind: Node
metadata: {name: Shouting}
---
apiVersion: v1
kind: Service
metadata:
  name: no-space
  labels: {nearside/locality: pool}
  annotations:
    nearside/locality:pool
spec: {clusterIP: 10.96.0.14, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: key-typo, labels: {kubernetes.io/service-name: key-typo}}
addressType: IPv4
ports: [{port: 8080}, {name: x, targetPort: 80}]
endpoints:
  - {addresses: [10.1.0.1], conditions: {ready: "true"}}
  - {addresses: [10.1.0.2]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlices
metadata: {name: plural}
---
apiVersion: v1
kind: Service.
metadata: {name: dotted}
