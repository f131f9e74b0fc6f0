# The nearest backend answers: on the node, else in the pool, else anywhere.
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    nearside/locality: node,pool,any
spec:
  clusterIP: 10.96.0.80
  ports:
    - name: http
      port: 80
---
# Requests never leave the pool. With no backend there, they are refused.
apiVersion: v1
kind: Service
metadata:
  name: till
  annotations:
    nearside/locality: pool
spec:
  clusterIP: 10.96.0.81
  ports:
    - name: http
      port: 80
