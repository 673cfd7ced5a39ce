{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "mcp-sidecar.metadata" (list . "" .Values.podMonitor.labels dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "mcp-sidecar.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: mcp-metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "mcp-sidecar.metadata" (list . "" .Values.prometheusRule.labels dict) | nindent 2 }}
spec: {{- (.Files.Get "monitoring/rules.yaml" | fromYaml).spec | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "mcp-sidecar.metadata" (list . "-dashboard" .Values.dashboard.labels dict) | nindent 2 }}
data:
  mcp-sidecar.json: |
    {{- .Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
