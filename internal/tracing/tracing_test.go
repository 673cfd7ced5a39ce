package tracing_test

import (
	"context"
	"net/http"
	"net/url"
	"testing"

	"go.opentelemetry.io/otel/baggage"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/mcpsidecar/mcp-sidecar/internal/tracing"
)

type fixedTransport struct{ response *http.Response }

func (t fixedTransport) RoundTrip(*http.Request) (*http.Response, error) { return t.response, nil }

func startRootSpan(ctx context.Context) (context.Context, *tracetest.SpanRecorder) {
	recorder := tracetest.NewSpanRecorder()
	ctx, _ = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer("test").Start(ctx, "root")
	return ctx, recorder
}

func TestNoAllocationWithoutSpan(t *testing.T) {
	ctx := t.Context()
	request := (&http.Request{URL: new(url.URL)}).WithContext(ctx)
	transport := tracing.WrapTransport(tracing.PeerUpstream, fixedTransport{new(http.Response)})
	allocationCount := testing.AllocsPerRun(100, func() {
		tracing.SanitizeHTTPSpan(trace.SpanFromContext(ctx))
		callCtx, call := tracing.StartCall(ctx, tracing.Call{Method: "ping"})
		_, span := tracing.StartSpan(tracing.InheritSpan(ctx, callCtx), "refresh")
		span.SetAttribute(tracing.UpstreamKey, "notes")
		span.LinkFrom(ctx)
		_, _ = transport.RoundTrip(request) //nolint:bodyclose // It has no body.
		span.End("timeout")
		call.End(tracing.OutcomeSuccess)
	})
	if allocationCount != 0 {
		t.Errorf("allocationCount = %v, expected 0", allocationCount)
	}
}

func TestInheritSpanCopiesOnlyTheSpan(t *testing.T) {
	callerBaggage, err := baggage.Parse("key=value")
	if err != nil {
		t.Fatal(err)
	}
	callerCtx, cancel := context.WithCancel(baggage.ContextWithBaggage(t.Context(), callerBaggage))
	callerCtx, _ = startRootSpan(callerCtx)
	cancel()
	ctx := tracing.InheritSpan(t.Context(), callerCtx)
	if actual, expected := tracing.GetTraceID(ctx), tracing.GetTraceID(callerCtx); actual != expected || actual == "" {
		t.Errorf("the trace id is %q, expected %q", actual, expected)
	}
	if ctx.Err() != nil || baggage.FromContext(ctx).Len() != 0 {
		t.Errorf("ctx has the error %v and the baggage %q, expected neither", ctx.Err(), baggage.FromContext(ctx))
	}
}

func TestLinkFromWaitingCaller(t *testing.T) {
	initiatorCtx, initiatorSpans := startRootSpan(t.Context())
	waiterCtx, waiterSpans := startRootSpan(t.Context())
	_, shared := tracing.StartSpan(initiatorCtx, "refresh")
	shared.LinkFrom(waiterCtx)
	shared.End(tracing.OutcomeSuccess)
	links, expected := waiterSpans.Started()[0].Links(), initiatorSpans.Ended()[0].SpanContext()
	if len(links) != 1 || !links[0].SpanContext.Equal(expected) {
		t.Errorf("links = %v, expected one to %v", links, expected)
	}
}

func TestTransportReplacesTraceHeadersInCopy(t *testing.T) {
	ctx, _ := startRootSpan(t.Context())
	request := (&http.Request{URL: new(url.URL), Header: http.Header{"Tracestate": {"other=trace"}}}).WithContext(ctx)
	next := new(recordingTransport)
	_, _ = tracing.WrapTransport(tracing.PeerUpstream, next).RoundTrip(request) //nolint:bodyclose // It fails.
	if len(next.header) != 1 || next.header.Get("Traceparent") == "" {
		t.Errorf("the sent header is %v, expected only Traceparent", next.header)
	}
	if len(request.Header) != 1 || request.Header.Get("Tracestate") == "" {
		t.Errorf("the caller's header is %v, expected it unchanged", request.Header)
	}
}

type recordingTransport struct{ header http.Header }

func (t *recordingTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	t.header = r.Header
	return nil, http.ErrServerClosed
}
