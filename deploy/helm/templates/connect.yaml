{{- if .Values.connect.enabled -}}
apiVersion: v1
kind: Service
metadata: {{- include "mcp-sidecar.metadata" (list . "-connect" dict dict) | nindent 2 }}
spec:
  selector: {{- include "mcp-sidecar.podLabels" . | nindent 4 }}
  # The only port. The agent listener must never be in a Service.
  ports:
    - {name: http, port: 80, targetPort: {{ .Values.sidecar.ports.connect }}}
{{- end }}

{{- if .Values.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "mcp-sidecar.metadata" (list . "-connect" dict .Values.ingress.annotations) | nindent 2 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecretName }}
  tls:
    - hosts: [{{ include "mcp-sidecar.publicHost" $ | quote }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ include "mcp-sidecar.publicHost" . | quote }}
      http:
        paths:
          - path: {{ include "mcp-sidecar.publicPath" . | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ include "mcp-sidecar.name" . }}-connect, port: {name: http}}
{{- end }}

{{- if .Values.httpRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "mcp-sidecar.metadata" (list . "-connect" dict .Values.httpRoute.annotations) | nindent 2 }}
spec:
  parentRefs: {{- toYaml .Values.httpRoute.parentRefs | nindent 4 }}
  hostnames: [{{ include "mcp-sidecar.publicHost" . | quote }}]
  rules:
    - matches:
        - path: {type: PathPrefix, value: {{ include "mcp-sidecar.publicPath" . | quote }}}
      backendRefs:
        - {name: {{ include "mcp-sidecar.name" . }}-connect, port: 80}
{{- end }}
