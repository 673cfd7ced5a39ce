package tracing

import (
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
)

const redactedValue = "REDACTED"

// allowedHTTPKeys is an allowlist, since a release of otelhttp can add attributes, as one did with url.query.
var allowedHTTPKeys = map[attribute.Key]bool{
	"http.request.method": true, "http.request.method_original": true, "http.route": true,
	"url.scheme": true, "url.path": true, "user_agent.original": true,
	"server.address": true, "client.address": true, "network.peer.address": true,
	"network.protocol.name": true, "network.protocol.version": true, "network.transport": true,
}

// SanitizeHTTPSpan overwrites the string attributes with which otelhttp has started span. It
// truncates those that are allowed, and redacts the others.
func SanitizeHTTPSpan(span trace.Span) {
	readable, isReadable := span.(interface{ Attributes() []attribute.KeyValue }) // the SDK's sampled spans are
	if !isReadable {
		return
	}
	for _, recorded := range readable.Attributes() {
		if recorded.Value.Type() != attribute.STRING {
			continue
		}
		value := redactedValue
		if allowedHTTPKeys[recorded.Key] {
			value = sanitizeValue(recorded.Value.AsString())
		}
		if value != recorded.Value.AsString() {
			span.SetAttributes(recorded.Key.String(value))
		}
	}
}
