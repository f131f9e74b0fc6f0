# What a Service cannot have of a pool's addresses, and mistakes in declaring them.
apiVersion: v1
kind: Node
metadata: {name: here, labels: {nearside/pool: shop}, annotations: {nearside/pool-addresses: "198.51.100.240/32, 198.51.100.241-243, 198.51.100.9-198.51.100.1, 198.51.100.244/24, 127.0.0.1"}}
status: {addresses: [{address: "198.51.100.11"}]}
---
apiVersion: v1
kind: Service
metadata: {name: a-first}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.1, ports: [{port: 80, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: b-no-room}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.2, ports: [{port: 80, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: c-first-to-ask}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.3, ports: [{port: 81, protocol: TCP}], loadBalancerIP: 198.51.100.240}
---
apiVersion: v1
kind: Service
metadata: {name: d-second-to-ask}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.4, ports: [{port: 81, protocol: TCP}], loadBalancerIP: 198.51.100.240}
---
apiVersion: v1
kind: Service
metadata: {name: e-outside}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.5, ports: [{port: 82, protocol: TCP}], loadBalancerIP: 192.0.2.1}
---
apiVersion: v1
kind: Service
metadata: {name: f-typo}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.6, ports: [{port: 83, protocol: TCP}], loadBalancerIP: 198.51.100}
---
apiVersion: v1
kind: Service
metadata: {name: g-two, annotations: {metallb.io/loadBalancerIPs: 198.51.100.241}}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.7, ports: [{port: 84, protocol: TCP}], loadBalancerIP: 198.51.100.240}
---
apiVersion: v1
kind: Service
metadata: {name: h-wrong-class}
spec: {type: LoadBalancer, loadBalancerClass: nearside/Pool, clusterIP: 10.96.0.8, ports: [{port: 85, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: i-wrong-type}
spec: {type: ClusterIP, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.9, ports: [{port: 86, protocol: TCP}]}
---
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceImport
metadata: {name: j-import, namespace: tenant}
spec: {type: ClusterSetIP, ips: [198.51.100.240], ports: [{port: 80}]}
