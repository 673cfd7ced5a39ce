// Package oauth is the client side of the OAuth protocol as MCP uses it: challenges,
// metadata, registration, authorization and token requests. It is lenient about
// syntax, stores nothing, and never puts a reply's body into an error.
package oauth

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/contentcoding"
	"github.com/mcpsidecar/mcp-sidecar/internal/dialguard"
	"github.com/mcpsidecar/mcp-sidecar/internal/httptransport"
)

// UserAgent is sent with every request: some firewalls reject a request without one.
const UserAgent = "mcp-sidecar"

const (
	// maxReplyBytes lets a row hold two replies, in base64, within the 1 MiB that Vault accepts.
	maxReplyBytes = 256 << 10
	maxRedirects  = 3
	maxRetryAfter = time.Hour
)

// An HTTPClient sends requests through one transport.
type HTTPClient struct{ Transport http.RoundTripper }

type httpReply struct {
	status int
	header http.Header
	body   []byte
}

func (r httpReply) isSuccess() bool { return r.status/100 == 2 }

// hasTransientStatus reports whether the status indicates a fault of the server rather than of the request.
func (r httpReply) hasTransientStatus() bool {
	return r.status >= 500 || r.status == http.StatusTooManyRequests || r.status == http.StatusRequestTimeout
}

func (r httpReply) parseRetryAfter() time.Duration { return ParseRetryAfter(r.header) }

// ParseRetryAfter parses RFC 9110 section 10.2.3. A date is relative to the server's clock.
func ParseRetryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds >= 0 {
		return time.Duration(min(max(seconds, 1), maxRetryAfter.Seconds()) * float64(time.Second))
	}
	retryAt, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return min(max(retryAt.Sub(now), time.Second), maxRetryAfter)
}

// openResponse sends req once. Only a GET follows redirects, since it carries no secret.
func (c HTTPClient) openResponse(req *http.Request) (*http.Response, error) {
	var connecting atomic.Bool
	req = req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		GetConn: func(string) { connecting.Store(true) },
		GotConn: func(httptrace.GotConnInfo) { connecting.Store(false) },
	}))
	req.Header.Set("User-Agent", UserAgent)
	contentcoding.RequestIdentity(req.Header)
	client := http.Client{Transport: c.Transport, CheckRedirect: func(_ *http.Request, via []*http.Request) error {
		if req.Method != http.MethodGet || len(via) > maxRedirects {
			return http.ErrUseLastResponse
		}
		return nil
	}}
	resp, err := client.Do(req) //nolint:gosec // The transport is the dial guard.
	if err == nil {
		contentcoding.DecodeResponse(resp)
		return resp, nil
	}
	redactedURL := RedactURL(req.URL.String())
	if blocked, ok := errors.AsType[*dialguard.BlockedError](err); ok {
		return nil, newError(KindRejected, "%s is not allowed: %s; if you trust that host, name it with `issuer`", redactedURL, blocked.Reason)
	}
	tlsCause := httptransport.DescribeTLSError(err)
	if tlsCause != "" && (connecting.Load() || httptransport.IsCertificateRejected(err)) {
		return nil, newError(KindTransient, "%s %s", redactedURL, tlsCause)
	}
	if cause, ok := errors.AsType[*url.Error](err); ok && connecting.Load() {
		return nil, newError(KindTransient, "%s could not be reached: %v", redactedURL, cause.Err)
	}
	// net/http quotes a malformed reply in its error, so the cause is omitted.
	return nil, newError(KindUnknownOutcome, "%s %s", redactedURL, httptransport.DescribeTransportError(err))
}

// sendRequest is openResponse, and also reads the whole body.
func (c HTTPClient) sendRequest(req *http.Request) (httpReply, error) {
	req.Header.Set("Accept", "application/json")
	resp, err := c.openResponse(req)
	if err != nil {
		return httpReply{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes+1))
	redactedURL := RedactURL(req.URL.String())
	switch {
	case err != nil:
		return httpReply{}, newError(KindUnknownOutcome, "the reply from %s was truncated or does not match its Content-Encoding", redactedURL)
	case len(body) > maxReplyBytes && resp.StatusCode/100 != 2: // an error page, of which only the status is needed
		body = nil
	case len(body) > maxReplyBytes:
		return httpReply{resp.StatusCode, resp.Header, nil}, &Error{Kind: KindRejected, tooLarge: true,
			Detail: "the reply from " + redactedURL + " is over the limit of 256 KiB"}
	}
	return httpReply{resp.StatusCode, resp.Header, body}, nil
}

func newRequest(ctx context.Context, method, target, contentType string, body io.Reader) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, method, target, body)
	if err != nil {
		return nil, newError(KindRejected, "%s is not a URL", Quote(target))
	}
	if contentType != "" {
		req.Header.Set("Content-Type", contentType)
	}
	return req, nil
}
