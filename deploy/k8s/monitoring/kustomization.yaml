# The PodMonitor, the alerts and the dashboard. It needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
  - ../../helm/monitoring
configurations: [selectors.yaml]
