package tests

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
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
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// A testCertificate is self-signed, and valid for 127.0.0.1 and notesHost.
type testCertificate struct {
	tls.Certificate
	certificatePEM, keyPEM   string
	certificateFile, keyFile string
}

func newTestCertificate(t *testing.T, name string, lifetime time.Duration) testCertificate {
	key := harness.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: time.Now().Add(-24 * time.Hour), NotAfter: time.Now().Add(lifetime),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, DNSNames: []string{notesHost}}
	c := testCertificate{
		certificatePEM: string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: harness.Must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))(t)})),
		keyPEM:         string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: harness.Must(x509.MarshalPKCS8PrivateKey(key))(t)})),
	}
	c.Certificate = harness.Must(tls.X509KeyPair([]byte(c.certificatePEM), []byte(c.keyPEM)))(t)
	c.certificateFile, c.keyFile = harness.WriteFile(t, "tls.crt", c.certificatePEM), harness.WriteFile(t, "tls.key", c.keyPEM)
	return c
}

func (c testCertificate) formatSetting() string {
	return "client_cert " + c.certificateFile + " " + c.keyFile
}

const clientNameHeader = "X-Client-Certificate"

// startTLSGateway terminates TLS for backend, and gives it the client's name in clientNameHeader.
func startTLSGateway(t *testing.T, backend string, config *tls.Config) *httptest.Server {
	target := harness.Must(url.Parse(backend))(t)
	gateway := httptest.NewUnstartedServer(&httputil.ReverseProxy{ErrorLog: log.New(io.Discard, "", 0), Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(target)
		for _, certificate := range r.In.TLS.PeerCertificates {
			r.Out.Header.Add(clientNameHeader, certificate.Subject.CommonName)
		}
	}})
	gateway.TLS = config
	startTLS(t, gateway)
	return gateway
}

func TestClientCertificateReachesOnlyConfiguredOrigins(t *testing.T) {
	f := newFleet(t)
	client := newTestCertificate(t, "agent", time.Hour)
	upstream := startTLSGateway(t, f.Notes.URL, &tls.Config{ClientAuth: tls.RequireAnyClientCert})
	issuer := startTLSGateway(t, f.Issuer.URL, &tls.Config{ClientAuth: tls.RequireAnyClientCert})
	discovered := startTLSGateway(t, f.Issuer.URL, &tls.Config{ClientAuth: tls.RequestClientCert})
	f.Notes.SetOptions(servers.MCPOptions{Resource: upstream.URL + servers.MCPPath})
	f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", []string{issuer.URL}))
	f.Issuer.Intercept(servers.IssuerMetadataPath, servers.EditJSON(func(metadata servers.Document) {
		metadata["token_endpoint"], metadata["registration_endpoint"] = issuer.URL+"/token", discovered.URL+"/register"
	}))
	f.Upstreams = fmt.Sprintf("upstream notes %s/mcp {\nissuer %s\nmetadata_issuer %s\nca_file %s\n%s\n}", upstream.URL, issuer.URL, f.Issuer.URL, writeCAFile(t, upstream), client.formatSetting())
	s := f.Start()
	mustRunCommand(t, s, "check", "notes")
	s.Connect("alice")
	s.NewAgent("alice").AssertAccount("alice")

	assertRequestHeader(t, f.Notes.Server, clientNameHeader, "agent", servers.MCPPath)
	assertRequestHeader(t, f.Issuer.Server, clientNameHeader, "agent", "/.well-known", "/token")
	assertRequestHeader(t, f.Issuer.Server, clientNameHeader, "", "/register")
}

func TestHTTPSProxyGetsNoClientCertificate(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{PublicMethods: []string{"*"}})
	upstream := startTLSGateway(t, f.Notes.URL, &tls.Config{ClientAuth: tls.RequireAnyClientCert})
	certificateCounts := make(chan int, 16)
	proxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		certificateCounts <- len(r.TLS.PeerCertificates)
		(&corporateNetwork{tlsGateway: upstream}).handleConnect(w, r)
	}))
	proxy.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	proxy.StartTLS()
	t.Cleanup(proxy.Close)
	f.Env = append(f.Env, "HTTPS_PROXY="+proxy.URL)
	f.Upstreams = fmt.Sprintf("upstream notes https://%s/mcp {\nca_file %s\n%s\n}", notesHost, writeCAFile(t, upstream), newTestCertificate(t, "agent", time.Hour).formatSetting())

	assertContains(t, "the reply", f.Start().Post("alice", initializeRequest).Body, `"name":"notes","version":"1"`)
	assertEqual(t, "certificates presented to the proxy", harness.Receive(t, certificateCounts, "a CONNECT request"), 0)
	assertRequestHeader(t, f.Notes.Server, clientNameHeader, "agent", servers.MCPPath)
}

func TestClientCertificateIsRotatedWithoutARestart(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{PublicMethods: []string{"*"}})
	first, second := newTestCertificate(t, "first", time.Hour), newTestCertificate(t, "second", time.Hour)
	upstream := startTLSGateway(t, f.Notes.URL, &tls.Config{ClientAuth: tls.RequireAnyClientCert})
	f.Upstreams = fmt.Sprintf("upstream notes %s/mcp {\nca_file %s\n%s\n}", upstream.URL, writeCAFile(t, upstream), first.formatSetting())
	s := f.Start()
	// The agent's GET stream keeps the HTTP/2 connection from becoming idle.
	agent := s.NewAgentFor("notes", "alice", servers.AgentOptions{Revision: "2025-06-18"})
	getClientName := func() string {
		agent.AssertAccount("anonymous")
		return last(f.Notes.Requests(servers.MCPPath)).Header.Get(clientNameHeader)
	}

	overwriteFile(t, first.certificateFile, second.certificatePEM)
	harness.WaitUntil(t, "a warning", func() bool {
		assertEqual(t, "the certificate while the key is the old one", getClientName(), "first")
		return hasLogged(s, "`client_cert` cannot be read")
	})
	assertCommandFails(t, runCommand(t, s, "validate", "--config", s.ConfigPath()), "client_cert", "does not match")
	overwriteFile(t, first.keyFile, "\ufeff"+strings.ReplaceAll(second.keyPEM, "\n", "\r\n"))
	harness.WaitUntil(t, "the new certificate", func() bool { return getClientName() == "second" })
}

func TestTLSFailuresNameTheirCause(t *testing.T) {
	f := newFleet(t)
	valid, expired, untrusted := newTestCertificate(t, "valid", time.Hour), newTestCertificate(t, "expired", -time.Hour), newTestCertificate(t, "untrusted", time.Hour)
	trusted := x509.NewCertPool()
	trusted.AddCert(valid.Leaf)
	trusted.AddCert(expired.Leaf)
	type testCase struct {
		server         testCertificate
		host, settings string
		expected       []string
	}
	trustServer := "ca_file " + valid.certificateFile + "\n"
	cases := map[string]testCase{
		"missing":   {valid, "127.0.0.1", trustServer, []string{"without a client certificate", "`client_cert`"}},
		"untrusted": {valid, "127.0.0.1", trustServer + untrusted.formatSetting(), []string{"rejected the client certificate", "`client_cert`"}},
		"expired":   {valid, "127.0.0.1", trustServer + expired.formatSetting(), []string{"client certificate, which expired", "`client_cert`"}},
		"authority": {valid, "127.0.0.1", "", []string{"unknown authority", "`ca_file`"}},
		"server":    {expired, "127.0.0.1", "ca_file " + expired.certificateFile, []string{"TLS certificate that has expired"}},
		"hostname":  {valid, "localhost", trustServer, []string{"hostname mismatch", notesHost}},
	}
	f.Upstreams = ""
	expectations := map[string][]string{}
	for name, c := range cases {
		for variant, config := range map[string]*tls.Config{
			"tls12": {MaxVersion: tls.VersionTLS12}, "tls13-h1": {NextProtos: []string{"http/1.1"}}, "tls13-h2": {},
		} {
			config.Certificates, config.ClientAuth, config.ClientCAs = []tls.Certificate{c.server.Certificate}, tls.RequireAndVerifyClientCert, trusted
			gateway := startTLSGateway(t, f.Notes.URL, config)
			f.Upstreams += fmt.Sprintf("upstream %s-%s %s/mcp {\n%s\n}\n", name, variant, strings.Replace(gateway.URL, "127.0.0.1", c.host, 1), c.settings)
			expectations[name+"-"+variant] = c.expected
		}
	}
	s := f.Start()
	for upstream, expected := range expectations {
		assertCommandFails(t, runCommand(t, s, "check", upstream), expected...)
		// With a large body, a write error usually precedes the alert.
		for _, body := range []string{harness.FormatToolCall("whoami"), formatLargeCall(512 * kib)} {
			assertContains(t, upstream, s.Do(http.MethodPost, s.URL("/"+upstream), body, "X-End-User", "alice").Body, expected...)
		}
		assertContains(t, upstream+" for a resumed GET", s.Do(http.MethodGet, s.URL("/"+upstream), "", "X-End-User", "alice", "Last-Event-Id", "1").Body, expected...)
	}
	assertEqual(t, "requests that reached the server", len(f.Notes.Requests("/")), 0)
}
