# On top of minimal.yaml.
audit: {calls: true}
accessLog: {enabled: true}
settings: |
  agent_user jwt {
    issuer https://login.example.com
    audience my-agent
  }
upstreams:
  notes:
    settings: |
      allow_tools read_* search
      deny_tools *_secrets
      require groups finance
