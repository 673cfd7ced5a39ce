package httptransport

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
)

const maxAttempts = 3

var errRepeatedGoAway = errors.New("the server closed each new connection without taking the request")

// A resendLimiter resends a request only if the server did not process it, for at most
// maxAttempts. Over HTTP/2, net/http would redial after a GOAWAY without limit or delay.
type resendLimiter struct{ next http.RoundTripper }

func (l resendLimiter) RoundTrip(r *http.Request) (*http.Response, error) {
	r = disableIdempotentRetry(r)
	switch {
	case r.URL.Scheme != "https": // never HTTP/2
		return l.next.RoundTrip(r)
	case r.GetBody == nil:
		return l.sendWithoutBody(r)
	default:
		return l.sendWithBody(r)
	}
}

// disableIdempotentRetry prevents net/http from resending a request that the server may
// have read, which it does if the request has an idempotency key. It looks up only the
// canonical names, and header names are case-insensitive, so they are sent in lower case.
// The retry of a request of which nothing was written is unaffected.
func disableIdempotentRetry(r *http.Request) *http.Request {
	for _, name := range [...]string{"Idempotency-Key", "X-Idempotency-Key"} {
		if values, ok := r.Header[name]; ok {
			r = r.Clone(r.Context())
			delete(r.Header, name)
			r.Header[strings.ToLower(name)] = values
		}
	}
	return r
}

// sendWithBody removes GetBody, so that net/http cannot resend. Resending a body that was
// processed would use a refresh token twice, or run a tool twice.
func (l resendLimiter) sendWithBody(r *http.Request) (*http.Response, error) {
	body := r.Body
	for attempt := 1; ; attempt++ {
		singleUse := *r
		singleUse.Body, singleUse.GetBody = body, nil
		resp, err := l.next.RoundTrip(&singleUse)
		if err == nil || attempt == maxAttempts || !isUnprocessed(err) {
			return resp, err
		}
		body, err = r.GetBody()
		if err != nil {
			return nil, err
		}
	}
}

// sendWithoutBody cannot disable net/http's resends, so it limits the new connections.
func (l resendLimiter) sendWithoutBody(r *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(r.Context()) // not deferred: the reply's body needs it
	var connectionCount atomic.Int32
	trace := &httptrace.ClientTrace{GotConn: func(conn httptrace.GotConnInfo) {
		if conn.Reused {
			return
		}
		count := connectionCount.Add(1)
		if count > maxAttempts {
			cancel(errRepeatedGoAway)
		}
	}}
	resp, err := l.next.RoundTrip(r.WithContext(httptrace.WithClientTrace(ctx, trace)))
	if err != nil && errors.Is(context.Cause(ctx), errRepeatedGoAway) {
		return nil, errRepeatedGoAway // HTTP/2 returns only "context canceled"
	}
	return resp, err
}

// isUnprocessed reports whether err is one of the two guarantees that the server did not
// process the request (RFC 9113 section 8.7). net/http has no sentinel for either.
func isUnprocessed(err error) bool {
	_, cause, resendable := strings.Cut(err.Error(), "cannot retry err")
	return resendable && (strings.Contains(cause, "graceful shutdown GOAWAY") || strings.Contains(cause, "REFUSED_STREAM"))
}
