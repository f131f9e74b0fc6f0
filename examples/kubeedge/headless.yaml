# Three headless Services whose ports differ from their target, as early KubeEdge had them.
# They need `--headless-ports default`.
apiVersion: v1
kind: Service
metadata: {name: till, namespace: default}
spec:
  clusterIP: None
  selector: {app: till}
  ports:
    - {name: http-0, port: 12345, targetPort: 80}
---
apiVersion: v1
kind: Pod
metadata:
  name: till
  namespace: default
  labels: {app: till}
spec:
  nodeName: edge-1
  hostNetwork: true
  containers:
    - {name: web, image: nginx}
---
apiVersion: v1
kind: Service
metadata: {name: camera, namespace: default}
spec:
  clusterIP: None
  selector: {app: camera}
  ports:
    - {name: http-0, port: 12346, targetPort: 80}
---
apiVersion: v1
kind: Pod
metadata:
  name: camera
  namespace: default
  labels: {app: camera}
spec:
  nodeName: edge-2
  hostNetwork: true
  containers:
    - {name: web, image: nginx}
---
apiVersion: v1
kind: Service
metadata: {name: reports, namespace: default}
spec:
  clusterIP: None
  selector: {app: reports}
  ports:
    - {name: http-0, port: 12347, targetPort: 80}
---
apiVersion: v1
kind: Pod
metadata:
  name: reports
  namespace: default
  labels: {app: reports}
spec:
  nodeName: cloud
  containers:
    - {name: web, image: nginx}
