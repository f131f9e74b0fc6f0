# An ingress controller behind one address, which outlasts any one board and the uplink.
# Every site whose subnet holds the address gets its own holder and its own controller.
apiVersion: v1
kind: Service
metadata:
  name: ingress
  namespace: default
  annotations:
    nearside/addresses: 10.0.0.240, fd00::f0
    nearside/locality: pool
spec:
  # externalTrafficPolicy needs this type. With Local, pods see their clients' own addresses, and
  # only a node with a pod holds the pool's address.
  type: NodePort
  externalTrafficPolicy: Local
  ipFamilyPolicy: PreferDualStack
  selector: {app: ingress}
  ports:
    - {name: http, port: 80, targetPort: 8080}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: ingress, namespace: default}
spec:
  selector:
    matchLabels: {app: ingress}
  template:
    metadata:
      labels: {app: ingress}
    spec:
      nodeSelector:
        example.com/ingress: "true"
      containers:
        # Any controller will do. Give it its own ServiceAccount and rights.
        - name: traefik
          image: traefik:v3
          args: ["--entrypoints.web.address=:8080", --providers.kubernetesingress]
