{{- if .Values.serviceAccount.create -}}
{{- $metadata := include "mcp-sidecar.metadata" (list . "" dict .Values.serviceAccount.annotations) | fromYaml -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- set $metadata "name" (include "mcp-sidecar.serviceAccountName" .) | toYaml | nindent 2 }}
{{- end }}
