# Only the till may reach the stock database, by its Service or directly.
apiVersion: v1
kind: Service
metadata: {name: stock, namespace: default}
spec:
  clusterIP: 10.96.0.80
  selector: {app: stock}
  ports:
    - {name: tcp-80, port: 80, targetPort: 8080, protocol: TCP}
    - {name: udp-80, port: 80, targetPort: 8080, protocol: UDP}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-the-till, namespace: default}
spec:
  podSelector:
    matchLabels: {app: stock}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: till}
      ports:
        - {port: 8080, protocol: TCP}
        - {port: 8080, protocol: UDP}
