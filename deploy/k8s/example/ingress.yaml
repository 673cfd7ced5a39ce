# One origin for both, so that the browser sends the application's cookies to /mcp.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: my-agent
spec:
  tls:
    - hosts: [agent.example.com]
      secretName: my-agent-tls
  rules:
    - host: agent.example.com
      http:
        paths:
          - path: /mcp
            pathType: Prefix
            backend:
              service: {name: mcp-sidecar-connect, port: {name: http}}
          - path: /
            pathType: Prefix
            backend:
              service: {name: my-agent, port: {name: http}}
