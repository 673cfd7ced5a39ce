package httptransport

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/mcpsidecar/mcp-sidecar/internal/dialguard"
)

// A certificateRouter presents the client certificate to the configured origins only.
// A TLS configuration applies to every host of its transport, so there are two pools.
type certificateRouter struct {
	addresses                           []string // host:port
	withCertificate, withoutCertificate http.RoundTripper
}

func (c certificateRouter) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme == "https" && slices.Contains(c.addresses, dialguard.GetHostPort(r.URL)) {
		return c.withCertificate.RoundTrip(r)
	}
	return c.withoutCertificate.RoundTrip(r)
}

func newCertificateRouter(guard *dialguard.Guard, origins []*url.URL, newTransport func() *http.Transport) certificateRouter {
	router := certificateRouter{withCertificate: newCertificatePool(guard, newTransport), withoutCertificate: newPool(newTransport, nil)}
	for _, u := range append([]*url.URL{guard.Config().Upstream}, origins...) {
		if u.Scheme == "https" {
			router.addresses = append(router.addresses, dialguard.GetHostPort(u))
		}
	}
	return router
}

// newCertificatePool returns a pool that presents the client certificate, if there is one.
func newCertificatePool(guard *dialguard.Guard, newTransport func() *http.Transport) *pool {
	if guard.Config().GetCertificate == nil {
		return newPool(newTransport, nil)
	}
	return newPool(func() *http.Transport {
		transport := newTransport()
		separateProxyTLS(guard, transport)
		return transport
	}, guard.Config().GetCertificate)
}

// separateProxyTLS keeps the client certificate from an HTTPS proxy, for which net/http
// would use the server's TLS configuration. The transport is told that the proxy is
// plain http, and its dialer makes the TLS connection to the proxy.
func separateProxyTLS(guard *dialguard.Guard, transport *http.Transport) {
	getProxy, dial := transport.Proxy, transport.DialContext
	if getProxy == nil {
		return
	}
	transport.Proxy = func(r *http.Request) (*url.URL, error) {
		proxy, err := getProxy(r)
		if proxy == nil || proxy.Scheme != "https" {
			return proxy, err
		}
		return &url.URL{Scheme: "http", User: proxy.User, Host: dialguard.GetHostPort(proxy)}, err
	}
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil || !guard.IsHTTPSProxy(address) {
			return conn, err
		}
		ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		host, _, _ := net.SplitHostPort(address) // dial has accepted the address
		tlsConn := tls.Client(conn, &tls.Config{ServerName: host, RootCAs: guard.Config().Roots})
		if err := tlsConn.HandshakeContext(ctx); err != nil {
			conn.Close()
			return nil, err
		}
		return tlsConn, nil
	}
}
