# On top of minimal.yaml.
agent:
  ports: [{containerPort: 8080}]
  env: [{name: MODEL, value: small}]
  volumeMounts: [{name: scratch, mountPath: /scratch}]
pod:
  labels: {team: agents}
  nodeSelector: {pool: agents}
  volumes: [{name: scratch, emptyDir: {}}]
sidecar:
  ports: {proxy: 18080, connect: 18081, metrics: 19090}
secrets: [code]
vault: {namespace: team, role: agent, authMount: cluster-a}
browserUser: |
  app http://127.0.0.1:8080/whoami {
    sign_in_url https://agent.example.com/login?next={return_url}
  }
settings: max_body 8MiB
globalOptions: |
  log {
    level WARN
  }
upstreams:
  code:
    url: https://mcp.code.example/mcp
    settings: |
      issuer https://login.code.example
      client_id abc123
      client_secret {file./run/secrets/code/client-secret}
      header X-Gateway "Bearer {file./run/secrets/code/gateway}"
ingress: {enabled: true, className: nginx, tlsSecretName: agent-tls}
podMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
networkPolicy:
  enabled: true
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
