package tracing

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// A Call is what a span records of an MCP request or notification. Only Method is required.
type Call struct {
	Method, Tool, ID, ProtocolVersion string
	// TraceParent and TraceState are those of params._meta.
	TraceParent, TraceState string
	StartedAt               time.Time
}

// StartCall starts the server span of OpenTelemetry's MCP conventions. If call.TraceParent is
// valid, that is its parent, and it links to the HTTP span of ctx. Otherwise it is the HTTP span's
// child. The caller must call End.
func StartCall(ctx context.Context, call Call) (context.Context, Span) {
	if !IsEnabled(ctx) {
		return ctx, Span{}
	}
	options := []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindServer), trace.WithTimestamp(call.StartedAt)}
	name := sanitizeValue(call.Method)
	if call.Tool != "" {
		name += " " + sanitizeValue(call.Tool)
		options = append(options, trace.WithAttributes(attribute.String("gen_ai.operation.name", "execute_tool")))
	}
	parentCtx := propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{"traceparent": call.TraceParent, "tracestate": call.TraceState})
	if trace.SpanContextFromContext(parentCtx).IsRemote() {
		options = append(options, trace.WithLinks(trace.LinkFromContext(ctx)))
	}
	ctx, started := getTracer(ctx).Start(parentCtx, name, options...)
	span := Span{started}
	span.SetAttribute("mcp.method.name", call.Method)
	span.SetAttribute("gen_ai.tool.name", call.Tool)
	span.SetAttribute("jsonrpc.request.id", call.ID)
	span.SetAttribute("mcp.protocol.version", call.ProtocolVersion)
	return ctx, span
}
