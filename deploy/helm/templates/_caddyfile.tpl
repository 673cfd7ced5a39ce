{{- define "mcp-sidecar.caddyfile" -}}
{{ .Values.caddyfile | default (include "mcp-sidecar.renderedCaddyfile" .) }}
{{- end }}

{{/* Takes a list: a depth in tabs, and lines from the values. */}}
{{- define "mcp-sidecar.lines" -}}
{{- $tabs := repeat (index . 0) "\t" }}
{{- range index . 1 | trim | splitList "\n" | compact }}
{{ $tabs }}{{ . }}
{{- end }}
{{- end }}

{{- define "mcp-sidecar.renderedCaddyfile" -}}
{{- $vault := .Values.vault -}}
{
	{{- include "mcp-sidecar.lines" (list 1 .Values.globalOptions) }}
	mcp_sidecar {
		vault {{ $vault.address }} {
			prefix {{ $vault.prefix }}
			mount {{ $vault.mount }}
			auth {{ $vault.authMethod | default "kubernetes" }} {{ include "mcp-sidecar.role" . }} /run/vault/token
			{{- with $vault.authMount }}
			auth_mount {{ . }}
			{{- end }}
			{{- with $vault.timeout }}
			timeout {{ . }}
			{{- end }}
			{{- with $vault.namespace }}
			namespace {{ . }}
			{{- end }}
			{{- with $vault.caFile }}
			ca_file {{ . }}
			{{- end }}
		}
		{{- with .Values.publicURL }}
		public_url {{ . }}
		{{- end }}
		{{- with .Values.browserUser }}
		{{- include "mcp-sidecar.lines" (list 2 (print "browser_user " (trim .))) }}
		{{- end }}
		{{- if .Values.audit.calls }}
		audit calls
		{{- end }}
		{{- include "mcp-sidecar.lines" (list 2 .Values.settings) }}
		{{- range $name, $upstream := .Values.upstreams }}
		upstream {{ $name }} {{ $upstream.url }}
		{{- with $upstream.settings }} {
			{{- include "mcp-sidecar.lines" (list 3 .) }}
		}
		{{- end }}
		{{- end }}
	}
}

http://:{{ .Values.sidecar.ports.proxy }} {
	bind 127.0.0.1
	{{- if .Values.tracing.enabled }}
	tracing
	{{- end }}
	{{- if .Values.accessLog.enabled }}
	{{- /* Caddy redacts only Authorization and cookies, not Mcp-Session-Id, Mcp-Param-* or an API key. */}}
	log {
		format filter {
			request>headers delete
			resp_headers delete
		}
	}
	{{- end }}
	mcp_proxy
}
{{- if .Values.connect.enabled }}

http://:{{ .Values.sidecar.ports.connect }} {
	{{- if .Values.tracing.enabled }}
	tracing
	{{- end }}
	mcp_connect
}
{{- end }}

http://:{{ .Values.sidecar.ports.metrics }} {
	metrics /metrics
	mcp_health
}
{{ end }}
