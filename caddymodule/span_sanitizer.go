package caddymodule

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	caddytracing "github.com/caddyserver/caddy/v2/modules/caddyhttp/tracing"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/mcpsidecar/mcp-sidecar/internal/tracing"
)

// A spanSanitizer removes the query string from Caddy's HTTP spans. It also covers a callback or a
// connect link that an earlier handler, such as forward_auth, answers.
type spanSanitizer struct{}

var _ sdktrace.SpanProcessor = spanSanitizer{}

func (spanSanitizer) OnStart(_ context.Context, span sdktrace.ReadWriteSpan) {
	if strings.HasSuffix(span.InstrumentationScope().Name, "/otelhttp") {
		tracing.SanitizeHTTPSpan(span)
	}
}

func (spanSanitizer) OnEnd(sdktrace.ReadOnlySpan)      {}
func (spanSanitizer) ForceFlush(context.Context) error { return nil }
func (spanSanitizer) Shutdown(context.Context) error   { return nil }

// sanitizeRequestSpan covers a request that arrives before registerSpanSanitizer has run: Caddy
// starts its listeners first.
func sanitizeRequestSpan(r *http.Request) {
	tracing.SanitizeHTTPSpan(trace.SpanFromContext(r.Context()))
}

// registerSpanSanitizer adds a spanSanitizer to the tracer provider of handler. Caddy exposes that
// provider only through a request's span, so this serves one request, whose parent is not sampled.
func registerSpanSanitizer(handler *caddytracing.Tracing) error {
	unsampled := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{1}})
	ctx := context.WithValue(trace.ContextWithSpanContext(context.Background(), unsampled), caddy.ReplacerCtxKey, caddy.NewReplacer())
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
	if err != nil {
		return fmt.Errorf("registering the span sanitizer: %w", err)
	}
	register := func(_ http.ResponseWriter, r *http.Request) error {
		provider := trace.SpanFromContext(r.Context()).TracerProvider()
		sdkProvider, isSDKProvider := provider.(*sdktrace.TracerProvider)
		if !isSDKProvider {
			return fmt.Errorf("registering the span sanitizer: the tracer provider is a %T, expected the SDK's", provider)
		}
		sdkProvider.RegisterSpanProcessor(spanSanitizer{})
		return nil
	}
	return handler.ServeHTTP(discardWriter{}, request, caddyhttp.HandlerFunc(register))
}

// A discardWriter avoids net/http/httptest, which would link package testing into the binary.
type discardWriter struct{}

func (discardWriter) Header() http.Header         { return http.Header{} }
func (discardWriter) WriteHeader(int)             {}
func (discardWriter) Write(p []byte) (int, error) { return len(p), nil }
