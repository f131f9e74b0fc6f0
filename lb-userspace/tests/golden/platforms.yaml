apiVersion: v1
kind: Node
metadata: {name: shop-1, labels: {apps.kubeedge.io/belonging-to: shop, zone1: a, zone2: x, openyurt.io/is-edge-worker: "true"}}
---
apiVersion: v1
kind: Node
metadata: {name: shop-2, labels: {apps.kubeedge.io/belonging-to: shop, zone1: b, zone2: x}}
---
apiVersion: v1
kind: Node
metadata: {name: plant-1, labels: {apps.openyurt.io/nodepool: plant, zone1: a}}
---
apiVersion: v1
kind: Node
metadata: {name: cloud-1, labels: {}}
---
apiVersion: v1
kind: Node
metadata: {name: cloud-2, labels: {}}
---
apiVersion: v1
kind: Service
metadata: {name: group, annotations: {apps.kubeedge.io/service-topology: range-nodegroup}}
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: group, labels: {kubernetes.io/service-name: group}}
addressType: IPv4
ports: [{port: 80}]
endpoints:
  - {addresses: [10.244.1.2], nodeName: shop-1}
  - {addresses: [10.244.2.2], nodeName: shop-2}
  - {addresses: [10.244.3.2], nodeName: plant-1}
  - {addresses: [10.244.4.2], nodeName: cloud-1}
  - {addresses: [10.244.5.2], nodeName: cloud-2}
  - {addresses: [10.244.6.2], nodeName: unknown}
---
apiVersion: v1
kind: Service
metadata: {name: grid, annotations: {topologyKeys: '["zone1", "zone2"]'}}
spec: {clusterIP: 10.96.0.2, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: grid, labels: {kubernetes.io/service-name: grid}}
addressType: IPv4
ports: [{port: 80}]
endpoints:
  - {addresses: [10.244.1.2], nodeName: shop-1}
  - {addresses: [10.244.2.2], nodeName: shop-2}
  - {addresses: [10.244.3.2], nodeName: plant-1}
  - {addresses: [10.244.4.2], nodeName: cloud-1}
  - {addresses: [10.244.5.2], nodeName: cloud-2}
  - {addresses: [10.244.6.2], nodeName: unknown}
---
apiVersion: v1
kind: Service
metadata: {name: grid-empty, annotations: {topologyKeys: '[]'}}
spec: {clusterIP: 10.96.0.3, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: grid-empty, labels: {kubernetes.io/service-name: grid-empty}}
addressType: IPv4
ports: [{port: 80}]
endpoints:
  - {addresses: [10.244.1.2], nodeName: shop-1}
  - {addresses: [10.244.2.2], nodeName: shop-2}
  - {addresses: [10.244.3.2], nodeName: plant-1}
  - {addresses: [10.244.4.2], nodeName: cloud-1}
  - {addresses: [10.244.5.2], nodeName: cloud-2}
  - {addresses: [10.244.6.2], nodeName: unknown}
---
apiVersion: v1
kind: Service
metadata: {name: grid-typo, annotations: {topologyKeys: zone1}}
spec: {clusterIP: 10.96.0.4, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: grid-typo, labels: {kubernetes.io/service-name: grid-typo}}
addressType: IPv4
ports: [{port: 80}]
endpoints:
  - {addresses: [10.244.1.2], nodeName: shop-1}
  - {addresses: [10.244.2.2], nodeName: shop-2}
  - {addresses: [10.244.3.2], nodeName: plant-1}
  - {addresses: [10.244.4.2], nodeName: cloud-1}
  - {addresses: [10.244.5.2], nodeName: cloud-2}
  - {addresses: [10.244.6.2], nodeName: unknown}
---
apiVersion: v1
kind: Service
metadata: {name: all-but-shop, annotations: {nodeport.openyurt.io/listen: "*, -shop, shop"}}
spec: {type: NodePort, clusterIP: 10.96.0.5, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: only-shop, annotations: {nodeport.openyurt.io/listen: shop}}
spec: {type: NodePort, clusterIP: 10.96.0.6, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: no-pool, annotations: {nodeport.openyurt.io/listen: ""}}
spec: {type: NodePort, clusterIP: 10.96.0.7, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: listen-typo, annotations: {nodeport.openyurt.io/listen: "*, -shop plant"}}
spec: {type: NodePort, clusterIP: 10.96.0.8, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: cloud-only, annotations: {svc.openyurt.io/discard: "true"}}
spec: {type: LoadBalancer, clusterIP: 10.96.0.9, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: misplaced, annotations: {svc.openyurt.io/discard: "true"}}
spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
