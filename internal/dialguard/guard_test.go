package dialguard_test

import (
	"context"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"testing"

	"golang.org/x/net/http/httpproxy"

	"github.com/mcpsidecar/mcp-sidecar/internal/dialguard"
	"github.com/mcpsidecar/mcp-sidecar/internal/httptransport"
)

// A fakeNetwork is a resolver and a dialler that open no connection, except that
// serverAddress connects to the test's server on loopback.
type fakeNetwork struct {
	dnsRecords    map[string][]string
	serverAddress string
	server        *httptest.Server
	dialled       []string
}

var errNoNetwork = errors.New("there is no network")

func (n *fakeNetwork) resolve(_ context.Context, _, host string) (ips []netip.Addr, err error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip}, nil
	}
	for _, ip := range n.dnsRecords[host] {
		ips = append(ips, netip.MustParseAddr(ip))
	}
	if ips == nil {
		return nil, errNoNetwork
	}
	return ips, nil
}

func (n *fakeNetwork) dial(_ context.Context, _, address string) (net.Conn, error) {
	if address == n.serverAddress {
		return net.Dial("tcp", n.server.Listener.Addr().String())
	}
	n.dialled = append(n.dialled, address)
	return nil, errNoNetwork
}

func mustParseURL(raw string) *url.URL {
	u, err := url.Parse(raw)
	if err != nil {
		panic(err)
	}
	return u
}

func (n *fakeNetwork) newGuard(upstream string, proxies httpproxy.Config, trusted ...*url.URL) *dialguard.Guard {
	cfg := dialguard.Config{Upstream: mustParseURL(upstream), Trusted: trusted, Resolve: n.resolve, Dial: n.dial,
		Proxy: func(r *http.Request) (*url.URL, error) { return proxies.ProxyFunc()(r.URL) }}
	if n.server != nil {
		cfg.Roots = x509.NewCertPool()
		cfg.Roots.AddCert(n.server.Certificate())
	}
	return dialguard.New(cfg)
}

// listDialledAddresses returns the addresses that a request for target tried to dial.
func (n *fakeNetwork) listDialledAddresses(t *testing.T, transport http.RoundTripper, target string) []string {
	t.Helper()
	n.dialled = nil
	resp, err := transport.RoundTrip(httptest.NewRequestWithContext(t.Context(), http.MethodGet, target, nil))
	if err == nil {
		resp.Body.Close()
		t.Fatalf("%s was reached", target)
	}
	return n.dialled
}

func TestDiscoveredURLsAreLimitedToUpstreamAddressClass(t *testing.T) {
	n := &fakeNetwork{dnsRecords: map[string][]string{
		"mcp.test": {"203.0.113.1"}, "login.test": {"203.0.113.2"}, "inner.test": {"10.0.0.2"}, "svc.test": {"10.0.0.1"},
		"mixed.test": {"203.0.113.2", "10.0.0.2"}, "loop.test": {"127.0.0.1"}, "meta.test": {"169.254.169.254"}, "localhost": {"127.0.0.1"},
	}}
	const public, private, loopback, linkLocal = "https://mcp.test/mcp", "http://svc.test/mcp", "http://localhost:9000/mcp", "https://169.254.1.1/mcp"
	for target, allowedFrom := range map[string][]string{
		"https://login.test":            {public, private, loopback, linkLocal},
		"http://login.test":             nil,
		"http://mcp.test":               nil,
		"https://inner.test":            {private},
		"https://10.1.2.3":              {private},
		"https://100.64.0.1":            {private},
		"https://[fd00::1]":             {private},
		"https://[::ffff:10.0.0.2]":     {private},
		"https://[64:ff9b::a00:2]":      {private},
		"https://mixed.test":            {private},
		"http://inner.test":             nil,
		"https://loop.test":             {loopback},
		"https://[::1]":                 {loopback},
		"http://127.0.0.1:9001":         {loopback},
		"https://0.0.0.0":               nil,
		"https://meta.test":             nil,
		"https://169.254.169.254":       nil,
		"https://[fe80::1]":             nil,
		"https://[fd00:ec2::254]":       nil,
		"https://100.100.100.200":       nil,
		"https://[2002:a9fe:a9fe::1]":   nil,
		"https://[::ffff:169.254.0.10]": nil,
	} {
		for _, upstream := range []string{public, private, loopback, linkLocal} {
			actual := len(n.listDialledAddresses(t, httptransport.NewOAuth(n.newGuard(upstream, httpproxy.Config{})), target)) > 0
			if expected := slices.Contains(allowedFrom, upstream); actual != expected {
				t.Errorf("%s, named by %s: dialled is %t, expected %t", target, upstream, actual, expected)
			}
		}
	}
}

func TestTheCheckedAddressIsTheOneDialled(t *testing.T) {
	n := &fakeNetwork{dnsRecords: map[string][]string{"mcp.test": {"203.0.113.1"}, "login.test": {"203.0.113.2"}}}
	actual := n.listDialledAddresses(t, httptransport.NewOAuth(n.newGuard("https://mcp.test", httpproxy.Config{})), "https://login.test")
	if !slices.Equal(actual, []string{"203.0.113.2:443"}) {
		t.Errorf("dialled %v", actual)
	}
}

func TestTrustedURLAllowsOnlyItsOrigin(t *testing.T) {
	n := &fakeNetwork{dnsRecords: map[string][]string{"mcp.test": {"203.0.113.1"}, "inner.test": {"10.0.0.2"}}}
	transport := httptransport.NewOAuth(n.newGuard("https://mcp.test", httpproxy.Config{}, mustParseURL("https://inner.test/realm")))
	for target, expected := range map[string]int{"https://Inner.test/token": 1, "https://inner.test:8200": 0, "http://inner.test:443": 0, "https://10.0.0.2": 0} {
		actual := n.listDialledAddresses(t, transport, target)
		if len(actual) != expected {
			t.Errorf("%s dialled %v", target, actual)
		}
	}
}

func TestPrivateClassNeedsTheUpstreamsCertificate(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	n := &fakeNetwork{server: server, serverAddress: "10.0.0.1:443",
		dnsRecords: map[string][]string{"example.com": {"10.0.0.1"}, "rebinds.test": {"10.0.0.1"}, "inner.test": {"10.0.0.2"}}}
	for upstream, expected := range map[string]int{"https://example.com": 1, "https://rebinds.test": 0} {
		actual := n.listDialledAddresses(t, httptransport.NewOAuth(n.newGuard(upstream, httpproxy.Config{})), "https://inner.test")
		if len(actual) != expected {
			t.Errorf("for %s, dialled %v", upstream, actual)
		}
	}
}

func TestPlainHTTPToPublicAddressIsBlocked(t *testing.T) {
	n := &fakeNetwork{dnsRecords: map[string][]string{"mcp.test": {"203.0.113.1"}, "svc.test": {"10.0.0.1"}, "proxy.test": {"10.0.0.9"}}}
	for _, proxies := range []httpproxy.Config{{}, {HTTPProxy: "http://proxy.test:3128"}} {
		for upstream, expected := range map[string][]string{"http://mcp.test/mcp": nil, "http://svc.test/mcp": {"10.0.0.1:80"}} {
			actual := n.listDialledAddresses(t, httptransport.NewForwarding(n.newGuard(upstream, proxies)), upstream)
			if !slices.Equal(actual, expected) {
				t.Errorf("%s with %+v dialled %v, expected %v", upstream, proxies, actual, expected)
			}
		}
	}
}

func TestProxyResolvesHostNamesExceptNoProxy(t *testing.T) {
	n := &fakeNetwork{dnsRecords: map[string][]string{"direct.test": {"203.0.113.3"}, "inner.direct.test": {"10.0.0.2"}, "proxy.direct.test": {"10.0.0.9"}}}
	proxies := httpproxy.Config{HTTPSProxy: "http://proxy.direct.test:3128", NoProxy: "direct.test"}
	guard := n.newGuard("https://mcp.test/mcp", proxies)
	for target, expected := range map[string][]string{
		"https://login.test":             {"proxy.direct.test:3128"},
		"https://direct.test":            {"203.0.113.3:443"},
		"https://inner.direct.test":      nil,
		"https://proxy.direct.test:3128": nil,
		"https://10.0.0.2":               nil,
		"https://169.254.169.254":        nil,
		"http://login.test":              nil,
	} {
		actual := n.listDialledAddresses(t, httptransport.NewOAuth(guard), target)
		if !slices.Equal(actual, expected) {
			t.Errorf("%s dialled %v, expected %v", target, actual, expected)
		}
	}
	for upstream, expected := range map[string]string{"https://mcp.test/mcp": "proxy.direct.test:3128", "https://direct.test/mcp": "direct.test:443"} {
		actual := n.listDialledAddresses(t, httptransport.NewForwarding(n.newGuard(upstream, proxies)), upstream)
		if !slices.Equal(actual, []string{expected}) {
			t.Errorf("%s dialled %v, expected %s", upstream, actual, expected)
		}
	}
}
