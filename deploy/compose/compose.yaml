# NOT RUN: no test starts these containers. Only the Caddyfile beside this file is validated.
#
#   make image BUILDER=docker
#   sidecar vault setup --prefix my-agent
#   vault token create -orphan -period=24h -no-default-policy -policy=mcp-sidecar-my-agent -field=token >vault-token
#   docker compose up
#
# vault-token must be readable by UID 47113.
services:
  sidecar:
    image: localhost/mcp-sidecar:dev
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 35s
    volumes: [./Caddyfile:/etc/mcp-sidecar/Caddyfile:ro]
    secrets: [vault-token]
    # The agent's web application, and the connect listener. Never publish 8080.
    ports: ["127.0.0.1:3000:3000", "127.0.0.1:8081:8081"]

  agent:
    image: registry.example.com/my-agent:1
    # One loopback for both, as in a pod. The agent also stops first.
    network_mode: service:sidecar
    depends_on: [sidecar]
    user: "1000"
    environment:
      MCP_SIDECAR_URL: http://127.0.0.1:8080

secrets:
  vault-token:
    file: ./vault-token
