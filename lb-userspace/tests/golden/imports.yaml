apiVersion: v1
kind: Service
metadata: {name: dns, namespace: kube-system}
spec: {clusterIP: 10.96.0.10, ports: [{port: 53}]}
---
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceImport
metadata: {name: thief, namespace: default}
spec: {type: ClusterSetIP, ips: [10.96.0.10], ports: [{name: a, port: 53}, {name: b, port: 54}]}
---
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceImport
metadata: {name: dual, namespace: default}
spec: {type: ClusterSetIP, ips: [10.112.0.2, "fd00:70::2"], ports: [{port: 80}]}
---
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceImport
metadata: {name: headless, namespace: default}
spec: {type: Headless, ports: [{port: 80}]}
---
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceImport
metadata: {name: waiting, namespace: default}
spec: {type: ClusterSetIP, ports: [{port: 80}]}
---
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceImport
metadata: {name: untyped, namespace: default}
spec: {ips: [10.112.0.3], ports: [{port: 80}]}
---
apiVersion: multicluster.x-k8s.io/v2
kind: ServiceImport
metadata: {name: future, namespace: default}
spec: {}
