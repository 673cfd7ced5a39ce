package httptransport

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"time"
)

// An HTTP/2 connection to the store that receives nothing for the sum of these is closed.
const (
	storePingInterval = 2 * time.Second
	storePingTimeout  = 3 * time.Second
)

// A storeTransport replaces its connections when the root CAs change, and after a timeout.
type storeTransport struct {
	pool     *pool
	getRoots func() *x509.CertPool
}

// NewStore returns the transport for the token store, with the dialer, proxy and TLS settings of
// base. getRoots and getCertificate must return the same pointer until their files change.
// getCertificate may be nil.
func NewStore(base *http.Transport, getRoots func() *x509.CertPool, getCertificate func() (*tls.Certificate, error)) http.RoundTripper {
	newTransport := func() *http.Transport {
		tlsConfig := base.TLSClientConfig.Clone()
		tlsConfig.RootCAs = getRoots()
		return &http.Transport{
			Proxy:               base.Proxy,
			DialContext:         base.DialContext,
			TLSClientConfig:     tlsConfig,
			TLSHandshakeTimeout: handshakeTimeout,
			ForceAttemptHTTP2:   true,
			HTTP2:               &http.HTTP2Config{SendPingTimeout: storePingInterval, PingTimeout: storePingTimeout},
			MaxIdleConnsPerHost: 64,
			IdleConnTimeout:     50 * time.Second, // below the 60 s idle timeout of most load balancers
		}
	}
	return storeTransport{newPool(newTransport, getCertificate), getRoots}
}

func (t storeTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	g, err := t.pool.getGeneration()
	if err != nil {
		return nil, err
	}
	if g.transport.TLSClientConfig.RootCAs != t.getRoots() {
		t.pool.replaceGeneration(g, g.certificate)
		g = t.pool.current.Load()
	}
	resp, err := t.pool.RoundTrip(r)
	// HTTP/1.1 has no ping, so each silent idle connection would cost one request its timeout.
	if err != nil && errors.Is(r.Context().Err(), context.DeadlineExceeded) {
		t.pool.replaceGeneration(g, g.certificate)
	}
	return resp, err
}
