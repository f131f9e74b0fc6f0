# Addresses from a pool's list. Services without a creation time are served in order of name.
apiVersion: v1
kind: Node
metadata: {name: here, labels: {nearside/pool: shop}}
status: {addresses: [{address: "198.51.100.11"}]}
---
apiVersion: v1
kind: Node
metadata: {name: peer, labels: {nearside/pool: shop}, annotations: {nearside/pool-addresses: " 198.51.100.240 - 198.51.100.242,2001:DB8::F0,"}}
status: {addresses: [{address: "198.51.100.241"}]}
---
apiVersion: v1
kind: Node
metadata: {name: numbered, labels: {nearside/pool: depot}}
status: {addresses: [{address: "203.0.113.11"}, {address: "2001:db8:1::11"}]}
---
apiVersion: v1
kind: Node
metadata: {name: cloud, labels: {nearside/pool: cloud}, annotations: {nearside/pool-addresses: "None"}}
status: {addresses: [{address: "198.18.0.11"}]}
---
apiVersion: v1
kind: Service
metadata: {name: a-web}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIPs: [10.96.0.1, "fd00:96::1"], ports: [{port: 80, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: b-udp}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.2, ports: [{port: 80, protocol: UDP}]}
---
apiVersion: v1
kind: Service
metadata: {name: c-clash}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.3, ports: [{port: 80, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: d-asks}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.4, ports: [{port: 443, protocol: TCP}], loadBalancerIP: 198.51.100.242}
---
apiVersion: v1
kind: Service
metadata: {name: e-metallb, annotations: {metallb.io/loadBalancerIPs: "2001:db8::f0, 198.51.100.242"}}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIPs: [10.96.0.5, "fd00:96::5"], ports: [{port: 444, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: f-old-metallb, annotations: {metallb.universe.tf/loadBalancerIPs: 198.51.100.250}}
spec: {type: LoadBalancer, loadBalancerClass: nearside/pool, clusterIP: 10.96.0.6, ports: [{port: 445, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: g-classless}
spec: {type: LoadBalancer, clusterIP: 10.96.0.7, ports: [{port: 446, protocol: TCP}]}
status: {loadBalancer: {ingress: [{ip: 198.51.100.242}]}}
---
apiVersion: v1
kind: Service
metadata: {name: h-classless}
spec: {type: LoadBalancer, clusterIP: 10.96.0.8, ports: [{port: 447, protocol: TCP}]}
---
apiVersion: v1
kind: Service
metadata: {name: i-foreign}
spec: {type: LoadBalancer, loadBalancerClass: example.com/lb, clusterIP: 10.96.0.9, ports: [{port: 448, protocol: TCP}]}
