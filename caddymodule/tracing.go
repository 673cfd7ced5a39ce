package caddymodule

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	caddytracing "github.com/caddyserver/caddy/v2/modules/caddyhttp/tracing" // also registers the `tracing` directive
	"go.uber.org/zap"
)

// spanFlushTimeout is how long an exit waits for the collector.
const spanFlushTimeout = 3 * time.Second

var isTracerProviderRetained atomic.Bool

// retainTracerProvider holds a reference to the tracer provider of Caddy's `tracing` handlers until
// the process exits, if ctx has such a handler. Caddy flushes the provider when it releases the last
// reference, with no timeout, and possibly before the broker has finished its refreshes.
func retainTracerProvider(ctx caddy.Context) error {
	if !hasTracingHandler(ctx) {
		return nil
	}
	wasRetained := isTracerProviderRetained.Swap(true)
	if wasRetained {
		return nil
	}
	reference := &caddytracing.Tracing{SpanName: "startup"}
	if err := reference.Provision(ctx); err != nil {
		return fmt.Errorf("retaining the tracer provider: %w", err)
	}
	caddy.OnExit(func(context.Context) { flushSpans(reference) })
	return registerSpanSanitizer(reference)
}

// flushSpans releases lastReference, and waits up to spanFlushTimeout for the export.
func flushSpans(lastReference *caddytracing.Tracing) {
	logger, result := caddy.Log().Named(appName), make(chan error, 1)
	go func() { result <- lastReference.Cleanup() }()
	select {
	case err := <-result:
		if err != nil {
			logger.Warn("exporting the last spans failed", zap.Error(err))
		}
	case <-time.After(spanFlushTimeout):
		logger.Warn("exporting the last spans timed out", zap.Duration("timeout", spanFlushTimeout))
	}
}

func hasTracingHandler(ctx caddy.Context) bool {
	app, err := ctx.AppIfConfigured("http")
	if err != nil {
		return false
	}
	for _, server := range app.(*caddyhttp.App).Servers {
		routes := slices.Clone(server.Routes)
		for _, route := range server.NamedRoutes {
			routes = append(routes, *route)
		}
		if slices.ContainsFunc(routes, isTracedRoute) {
			return true
		}
	}
	return false
}

func isTracedRoute(route caddyhttp.Route) bool {
	return slices.ContainsFunc(route.Handlers, func(handler caddyhttp.MiddlewareHandler) bool {
		switch handler := handler.(type) {
		case *caddytracing.Tracing:
			return true
		case *caddyhttp.Subroute:
			return slices.ContainsFunc(handler.Routes, isTracedRoute)
		}
		return false
	})
}
