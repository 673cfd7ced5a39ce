package tracing

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// A Peer is the kind of server that a transport sends to. It is part of the span's name.
type Peer string

// Only PeerUpstream receives trace headers.
const (
	PeerUpstream Peer = "upstream"
	PeerOAuth    Peer = "oauth"
	PeerVault    Peer = "vault"
)

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// WrapTransport returns next with a client span for each request, which ends with the response's
// body. Of the URL it records only the host and port: a path or a query can hold a secret.
func WrapTransport(peer Peer, next http.RoundTripper) http.RoundTripper {
	return &transport{peer, next}
}

type transport struct {
	peer Peer
	next http.RoundTripper
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if !IsEnabled(r.Context()) {
		return t.next.RoundTrip(r)
	}
	ctx, started := getTracer(r.Context()).Start(r.Context(), r.Method+" "+string(t.peer), trace.WithSpanKind(trace.SpanKindClient))
	span := Span{started}
	span.SetAttribute("http.request.method", r.Method)
	span.SetServerAddress(r.URL)
	r = r.WithContext(ctx)
	if t.peer == PeerUpstream {
		r.Header = replaceTraceHeaders(ctx, r.Header)
	}
	resp, err := t.next.RoundTrip(r)
	if err != nil {
		span.End(classifyTransportError(ctx))
		return nil, err
	}
	started.SetAttributes(attribute.Int("http.response.status_code", resp.StatusCode))
	resp.Body = &tracedBody{ReadCloser: resp.Body, ctx: ctx, span: span, outcome: t.classifyStatus(resp.StatusCode)}
	return resp, nil
}

// SetServerAddress records the host and port of target.
func (s Span) SetServerAddress(target *url.URL) {
	if s.span == nil {
		return
	}
	s.SetAttribute("server.address", target.Hostname())
	port, err := strconv.Atoi(cmp.Or(target.Port(), defaultPorts[target.Scheme]))
	if err == nil {
		s.span.SetAttributes(attribute.Int("server.port", port))
	}
}

// replaceTraceHeaders returns a copy of header that names the span of ctx as the parent.
func replaceTraceHeaders(ctx context.Context, header http.Header) http.Header {
	header = header.Clone()
	header.Del("Tracestate") // it may belong to another trace than that of params._meta
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(header))
	return header
}

// classifyStatus accepts a 404 for a row that does not exist, or a metadata URL that an issuer does not use.
func (t *transport) classifyStatus(status int) (outcome string) {
	if status == http.StatusNotFound && t.peer != PeerUpstream {
		return OutcomeSuccess
	}
	return ClassifyStatus(status)
}

// ClassifyStatus returns the outcome of an HTTP response with status.
func ClassifyStatus(status int) (outcome string) {
	if status < http.StatusBadRequest {
		return OutcomeSuccess
	}
	return strconv.Itoa(status)
}

func classifyTransportError(ctx context.Context) (outcome string) {
	switch {
	case errors.Is(context.Cause(ctx), context.DeadlineExceeded):
		return "timeout"
	case ctx.Err() != nil:
		return "canceled"
	}
	return "transport_error"
}

// A tracedBody ends span when it is closed, or when a read fails.
type tracedBody struct {
	io.ReadCloser
	ctx     context.Context
	span    Span
	outcome string // of the response's status
}

func (b *tracedBody) Read(p []byte) (int, error) {
	byteCount, err := b.ReadCloser.Read(p)
	switch {
	case err == nil:
	case errors.Is(err, io.EOF), errors.Is(context.Cause(b.ctx), context.Canceled): // a stream usually ends by cancellation
		b.span.End(b.outcome)
	default:
		b.span.End(classifyTransportError(b.ctx))
	}
	return byteCount, err
}

func (b *tracedBody) Close() error {
	b.span.End(b.outcome)
	return b.ReadCloser.Close()
}
