{{- if .Values.networkPolicy.enabled -}}
{{- $policy := .Values.networkPolicy -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "mcp-sidecar.metadata" (list . "" dict dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "mcp-sidecar.podLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.sidecar.ports.metrics }}}]
      from: {{ toJson $policy.metricsFrom }}
    {{- if .Values.connect.enabled }}
    - ports: [{port: {{ .Values.sidecar.ports.connect }}}]
      from: {{ toJson $policy.connectFrom }}
    {{- end }}
    {{- range .Values.agent.ports }}
    - ports: [{port: {{ .containerPort }}, protocol: {{ .protocol | default "TCP" }}}]
      from: {{ toJson $policy.agentFrom }}
    {{- end }}
    {{- with $policy.ingress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
