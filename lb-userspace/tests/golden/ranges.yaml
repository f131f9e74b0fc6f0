apiVersion: v1
kind: Node
metadata: {name: here}
---
apiVersion: v1
kind: Node
metadata: {name: there}
status: {addresses: [{type: InternalIP, address: 10.0.0.12}]}
---
# The field outranks the annotation, and its one range has a typo.
apiVersion: v1
kind: Service
metadata:
  name: typo
  annotations: {service.beta.kubernetes.io/load-balancer-source-ranges: 0.0.0.0/0}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.1
  externalIPs: [10.0.0.12]
  loadBalancerSourceRanges: [10.0.0.0/33]
  ports: [{port: 80}]
status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}
