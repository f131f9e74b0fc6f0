# Copy this file to /var/lib/rancher/k3s/server/manifests on a k3s server. See docs/k3s.md.
apiVersion: helm.cattle.io/v1
kind: HelmChart
metadata:
  name: nearside
  namespace: kube-system
spec:
  # Otherwise k3s's Helm job would need the API server's ClusterIP, which only nearside may serve.
  bootstrap: true
  # By default k3s uninstalls a release whose upgrade has failed, which would disable every agent.
  failurePolicy: abort
  # Put your own values in a HelmChartConfig, so that the next release's file can replace this one.
  valuesContent: |
    preset: k3s
  # `cargo xtask dist` fills this in with the chart.
  chartContent: CHART_IN_BASE64
