# The alerts and the dashboard are here because Helm reads no file outside its chart.
# deploy/k8s/monitoring reaches them through this file.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rules.yaml]
configMapGenerator:
  - name: mcp-sidecar-dashboard
    files: [mcp-sidecar.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
