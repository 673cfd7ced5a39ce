apiVersion: v1
kind: Service
metadata:
  name: mcp-sidecar-connect
spec:
  selector: {mcp-sidecar/instance: mcp-sidecar}
  # The only port. The agent listener must never be in a Service.
  ports:
    - {name: http, port: 80, targetPort: 8081}
