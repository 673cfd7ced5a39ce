apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agents
labels: [{pairs: {agent: mine}, includeSelectors: true}]
resources: [../../../../deploy/k8s/example]
components: [../../../../deploy/k8s/monitoring]
