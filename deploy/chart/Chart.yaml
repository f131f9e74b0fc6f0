apiVersion: v2
name: nearside
description: An eBPF Service load balancer for Kubernetes at the edge
type: application
version: 0.2.0
appVersion: 0.2.0
# EndpointSlices are v1 from here on.
kubeVersion: ">=1.21.0-0"
