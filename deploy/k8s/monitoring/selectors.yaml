# Lets `labels` with includeSelectors narrow the PodMonitor, as it does a Service.
commonLabels:
  - {kind: PodMonitor, path: spec/selector/matchLabels, create: true}
