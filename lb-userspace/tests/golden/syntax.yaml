apiVersion: v1
kind: Service
metadata: {name: before-the-error}
spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}
---
kind: Service
spec:
  ports: [{port: 80}
