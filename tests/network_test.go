package tests

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// The certificate of httptest covers these names, which only the proxy resolves.
const notesHost, issuerHost = "mcp.example.com", "login.example.com"

func startTLS(t *testing.T, server *httptest.Server) {
	server.EnableHTTP2, server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
}

func writeCAFile(t *testing.T, server *httptest.Server) string {
	return harness.WriteFile(t, "ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
}

// A corporateNetwork puts the fleet's server and issuer behind a CONNECT proxy,
// under public hostnames, with TLS and HTTP/2.
type corporateNetwork struct {
	proxy             *servers.Server
	tlsGateway        *httptest.Server
	http1RequestCount atomic.Int32
}

func newCorporateNetwork(t *testing.T, f *harness.Fleet) *corporateNetwork {
	c := new(corporateNetwork)
	publicNames := strings.NewReplacer(f.Notes.URL, "https://"+notesHost, f.Issuer.URL, "https://"+issuerHost)
	c.tlsGateway = httptest.NewUnstartedServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			if r.In.ProtoMajor != 2 {
				c.http1RequestCount.Add(1)
			}
			backend, _ := url.Parse(map[string]string{notesHost: f.Notes.URL, issuerHost: f.Issuer.URL}[r.In.Host])
			r.SetURL(backend)
		},
		ErrorLog: log.New(io.Discard, "", 0),
		ModifyResponse: func(resp *http.Response) error {
			resp.Header.Set("WWW-Authenticate", publicNames.Replace(resp.Header.Get("WWW-Authenticate")))
			if !strings.HasPrefix(resp.Request.URL.Path, "/.well-known") {
				return nil
			}
			body, err := io.ReadAll(resp.Body)
			resp.Header.Del("Content-Length")
			resp.Body, resp.ContentLength = io.NopCloser(strings.NewReader(publicNames.Replace(string(body)))), -1
			return err
		},
	})
	startTLS(t, c.tlsGateway)
	c.proxy = servers.NewServer(http.HandlerFunc(c.handleConnect))
	t.Cleanup(c.proxy.Close)
	f.Notes.SetOptions(servers.MCPOptions{Resource: "https://" + notesHost + servers.MCPPath})
	setCallbackIssuer(f, "https://"+issuerHost)
	f.Env = append(f.Env, "HTTPS_PROXY="+c.proxy.URL)
	return c
}

// handleConnect tunnels every CONNECT request to tlsGateway, on loopback.
func (c *corporateNetwork) handleConnect(w http.ResponseWriter, r *http.Request) {
	serverConn, err := net.Dial("tcp", c.tlsGateway.Listener.Addr().String())
	if err != nil || r.Method != http.MethodConnect {
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	defer serverConn.Close()
	clientConn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer clientConn.Close()
	fmt.Fprint(clientConn, "HTTP/1.1 200 OK\r\n\r\n")
	go func() { _, _ = io.Copy(serverConn, clientConn); serverConn.Close() }()
	_, _ = io.Copy(clientConn, serverConn)
}

func (c *corporateNetwork) newBrowser(t *testing.T, user string) *servers.Browser {
	transport := c.tlsGateway.Client().Transport.(*http.Transport).Clone()
	transport.Proxy = func(r *http.Request) (*url.URL, error) {
		if r.URL.Scheme == "https" {
			return url.Parse(c.proxy.URL)
		}
		return nil, nil
	}
	t.Cleanup(transport.CloseIdleConnections)
	browser := servers.NewBrowser(user)
	browser.Client.Transport = transport
	browser.Client.Jar.SetCookies(&url.URL{Scheme: "https", Host: issuerHost}, []*http.Cookie{{Name: "issuer_account", Value: user}})
	return browser
}

func (c *corporateNetwork) formatTunnelHosts() string {
	hosts := map[string]bool{}
	for _, r := range c.proxy.Requests("") {
		hosts[r.Host] = true
	}
	return fmt.Sprint(hosts)
}

func TestThroughAProxyWithAPrivateCA(t *testing.T) {
	f := newFleet(t)
	c := newCorporateNetwork(t, f)
	f.Upstreams = "upstream notes https://MCP.Example.com/mcp"
	s := f.Start()
	assertEqual(t, "without the CA", s.Post("alice", formatRequest("ping")).Reason(), "upstream_unavailable")
	s.WaitForOutput(t, "certificate")

	f.Upstreams += " {\nca_file " + writeCAFile(t, c.tlsGateway) + "\n}"
	s.Reload()
	alice := s.NewAgent("alice")
	assertEqual(t, "the consent", summarizePage(f.Open(c.newBrowser(t, "alice"), alice.Call("connect_notes").ConnectURL)), "200")
	f.Issuer.InvalidateAccessTokens()
	alice.AssertAccount("alice")
	assertEqual(t, "refreshes", countRefreshes(f), 1)
	assertEqual(t, "tunnels", c.formatTunnelHosts(), "map[login.example.com:443:true mcp.example.com:443:true]")
	assertEqual(t, "requests over HTTP/1", c.http1RequestCount.Load(), 0)
}

func TestLargeBodyIsReplayedOverTLS(t *testing.T) {
	f := newFleet(t)
	c := newCorporateNetwork(t, f)
	f.Upstreams = "upstream notes https://" + notesHost + "/mcp {\nca_file " + writeCAFile(t, c.tlsGateway) + "\n}"
	s := f.Start()
	assertEqual(t, "the consent", summarizePage(f.Open(c.newBrowser(t, "alice"), s.NewAgent("alice").Call("connect_notes").ConnectURL)), "200")
	f.Notes.SetOptions(servers.MCPOptions{Resource: "https://" + notesHost + servers.MCPPath, Stateless: true})

	body := formatLargeCall(2 * mib)
	f.Issuer.InvalidateAccessTokens()
	s.Post("alice", body)
	retry := last(f.Notes.Requests(servers.MCPPath))
	assertEqual(t, "the retry's status and body", fmt.Sprint(retry.Status, retry.Body == body), "200 true")
	assertEqual(t, "refreshes", countRefreshes(f), 1)
}

func TestPublicServerCannotAdvertiseALoopbackIssuer(t *testing.T) {
	f := newFleet(t)
	c := newCorporateNetwork(t, f)
	loopbackIssuer := f.NewIssuer()
	upstream := "upstream notes https://" + notesHost + "/mcp {\nca_file " + writeCAFile(t, c.tlsGateway) + "\n%s\n}"
	f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", []string{loopbackIssuer.URL}))
	f.Upstreams = fmt.Sprintf(upstream, "")
	s := f.Start()
	assertContains(t, "the error", s.Post("alice", formatRequest("resources/read")).Body, "misconfigured", loopbackIssuer.URL, "`issuer`")
	assertEqual(t, "requests to it", len(loopbackIssuer.Requests("/")), 0)

	f.Upstreams = fmt.Sprintf(upstream, "issuer "+loopbackIssuer.URL)
	s.Reload()
	assertEqual(t, "with the issuer configured", s.Post("alice", formatRequest("resources/read")).Reason(), "consent_required")
}
