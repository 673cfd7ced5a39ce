# sidecar vault setup --prefix my-agent --service-account agents/my-agent
# kubectl apply -k deploy/k8s/example
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agents
resources:
  - agent.yaml
  - ingress.yaml
components:
  - ../component
  # With the Prometheus Operator:
  # - ../monitoring
# Its name gets a hash, so a changed Caddyfile rolls the pods.
configMapGenerator:
  - name: mcp-sidecar
    files: [Caddyfile]
images:
  - {name: mcp-sidecar, newName: registry.example.com/mcp-sidecar, newTag: dev}
