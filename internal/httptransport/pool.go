package httptransport

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
)

// A pool sends requests through an http.Transport, which it replaces when the pooled
// connections are stale: after a connection is lost, or the client certificate changes.
// Closing idle connections would not be enough, because an HTTP/2 connection with an
// open stream is never idle. Requests in progress finish on the old transport.
type pool struct {
	newTransport   func() *http.Transport
	getCertificate func() (*tls.Certificate, error) // nil if no certificate is presented
	current        atomic.Pointer[generation]
}

// A generation is one of a pool's successive transports.
type generation struct {
	transport   *http.Transport
	certificate *tls.Certificate // nil if none is presented
	// certificateRequestCount counts the handshakes in which a server asked for a client certificate.
	certificateRequestCount atomic.Int64
}

func newPool(newTransport func() *http.Transport, getCertificate func() (*tls.Certificate, error)) *pool {
	p := &pool{newTransport: newTransport, getCertificate: getCertificate}
	p.current.Store(p.newGeneration(nil))
	return p
}

func (p *pool) newGeneration(certificate *tls.Certificate) *generation {
	g := &generation{transport: p.newTransport(), certificate: certificate}
	g.transport.TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		g.certificateRequestCount.Add(1)
		if certificate == nil {
			return new(tls.Certificate), nil
		}
		return certificate, nil
	}
	return g
}

func (p *pool) RoundTrip(r *http.Request) (*http.Response, error) {
	g, err := p.getGeneration()
	if err != nil {
		return nil, err
	}
	requestCount := g.certificateRequestCount.Load()
	resp, err := resendLimiter{g.transport}.RoundTrip(r)
	if err == nil || r.Context().Err() != nil {
		return resp, err
	}
	// A NAT or load balancer that drops one idle connection has usually dropped all of them.
	if isConnectionLost(err) {
		p.replaceGeneration(g, g.certificate)
	}
	if g.certificateRequestCount.Load() != requestCount {
		err = wrapClientCertificateError(err, g.certificate)
	}
	return nil, err
}

// getGeneration returns a generation that presents the current certificate.
func (p *pool) getGeneration() (*generation, error) {
	for {
		g := p.current.Load()
		if p.getCertificate == nil {
			return g, nil
		}
		certificate, err := p.getCertificate()
		if err != nil || certificate == g.certificate {
			return g, err
		}
		p.replaceGeneration(g, certificate)
	}
}

// replaceGeneration does nothing if another request has already replaced stale.
func (p *pool) replaceGeneration(stale *generation, certificate *tls.Certificate) {
	replaced := p.current.CompareAndSwap(stale, p.newGeneration(certificate))
	if replaced {
		stale.transport.CloseIdleConnections()
	}
}

// connectionLostMessages are errors of net/http that have no exported sentinel.
var connectionLostMessages = []string{
	"server closed idle connection", "client connection lost", "client conn is closed", "client conn could not be established",
}

// isConnectionLost reports whether err is the reset or closure of an established connection.
func isConnectionLost(err error) bool {
	if opError, ok := errors.AsType[*net.OpError](err); ok {
		return opError.Op == "read" || opError.Op == "write"
	}
	for _, message := range connectionLostMessages {
		if strings.HasSuffix(err.Error(), message) {
			return true
		}
	}
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, net.ErrClosed)
}
