{{- include "mcp-sidecar.check" . -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "mcp-sidecar.metadata" (list . "-caddyfile" dict dict) | nindent 2 }}
data:
  Caddyfile: |
    {{- include "mcp-sidecar.caddyfile" . | trim | nindent 4 }}
