apiVersion: v1
kind: Node
metadata: {name: here}
---
apiVersion: v1
kind: Service
metadata:
  name: typed-loosely
  annotations: {nearside/backend-health: true, nearside/trust-local-health: " True "}
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata:
  name: neither
  annotations: {nearside/backend-health: sometimes, nearside/trust-local-heath: "true"}
spec: {clusterIP: 10.96.0.2, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata:
  name: both
  annotations: {nearside/backend-health: "false", nearside/trust-local-health: "true"}
spec: {clusterIP: 10.96.0.3, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata:
  name: url
  annotations: {nearside/health-check: "http://web/ready"}
spec: {clusterIP: 10.96.0.4, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata:
  name: no-port-for-it
  annotations: {nearside/health-check: " HTTP: /ready"}
spec: {clusterIP: 10.96.0.5, ports: [{port: 443, appProtocol: https}]}
