// Package tracing creates OpenTelemetry spans. It has no tracer provider of its own: a span is
// only ever the descendant of one that the context already has, and uses that one's provider.
// If the context has none, every function here does nothing and allocates nothing.
//
// An error is recorded as a label, never as its text, which may quote a remote party.
package tracing

import (
	"context"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

const (
	instrumentationScope = "github.com/mcpsidecar/mcp-sidecar"
	maxValueBytes        = 128
)

// OutcomeSuccess is the one outcome that [Span.End] does not record as an error.
const OutcomeSuccess = "success"

// Attributes that no convention defines.
const (
	UpstreamKey  = "mcp_sidecar.upstream"
	TriggerKey   = "mcp_sidecar.trigger"
	GrantTypeKey = "mcp_sidecar.grant_type"
	OutcomeKey   = "mcp_sidecar.outcome"
)

// A Span is an operation in a trace. The zero value records nothing.
type Span struct{ span trace.Span }

// IsEnabled reports whether ctx has a span, sampled or not.
func IsEnabled(ctx context.Context) bool { return trace.SpanContextFromContext(ctx).IsValid() }

// GetSpan returns the span of ctx. Only the code that started it may end it.
func GetSpan(ctx context.Context) Span { return Span{trace.SpanFromContext(ctx)} }

// GetTraceID returns the id of the trace of ctx, or "" if it has none.
func GetTraceID(ctx context.Context) string {
	if !IsEnabled(ctx) {
		return ""
	}
	return trace.SpanContextFromContext(ctx).TraceID().String()
}

// InheritSpan returns ctx with the span of callerCtx. It copies neither the cancellation of
// callerCtx nor its other values, such as baggage.
func InheritSpan(ctx, callerCtx context.Context) context.Context {
	if !IsEnabled(callerCtx) {
		return ctx
	}
	return trace.ContextWithSpan(ctx, trace.SpanFromContext(callerCtx))
}

// StartSpan starts a child of the span of ctx. The caller must call End.
func StartSpan(ctx context.Context, name string) (context.Context, Span) {
	if !IsEnabled(ctx) {
		return ctx, Span{}
	}
	ctx, span := getTracer(ctx).Start(ctx, name)
	return ctx, Span{span}
}

func getTracer(ctx context.Context) trace.Tracer {
	return trace.SpanFromContext(ctx).TracerProvider().Tracer(instrumentationScope)
}

// SetAttribute records the first 128 bytes of value, unless it is empty.
func (s Span) SetAttribute(key, value string) {
	if s.span != nil && value != "" {
		s.span.SetAttributes(attribute.String(key, sanitizeValue(value)))
	}
}

// LinkFrom adds a link to s from the span of ctx, whose operation waits for that of s.
func (s Span) LinkFrom(ctx context.Context) {
	if s.span != nil {
		trace.SpanFromContext(ctx).AddLink(trace.Link{SpanContext: s.span.SpanContext()})
	}
}

// End ends s. Any outcome but [OutcomeSuccess] is its error.type. Only the first call has an effect.
func (s Span) End(outcome string) {
	if s.span == nil {
		return
	}
	if outcome != OutcomeSuccess {
		s.SetAttribute("error.type", outcome)
		s.span.SetStatus(codes.Error, "")
	}
	s.span.End()
}

// sanitizeValue truncates value and removes invalid UTF-8, which would fail the export of a whole
// batch. It returns a copy, so that a queued span does not retain a long value.
func sanitizeValue(value string) string {
	return strings.Clone(strings.ToValidUTF8(value[:min(len(value), maxValueBytes)], ""))
}
