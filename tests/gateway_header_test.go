package tests

import (
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const gatewaySecret = servers.SecretPrefix + "gateway"

func overwriteFile(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

// assertRequestHeader checks the requests to each path prefix. An empty expected value means no header.
func assertRequestHeader(t *testing.T, server *servers.Server, name, expected string, prefixes ...string) {
	t.Helper()
	for _, prefix := range prefixes {
		requests := server.Requests(prefix)
		if len(requests) == 0 {
			t.Errorf("no request to %s", prefix)
		}
		for _, r := range requests {
			assertEqual(t, name+" of "+r.Method+" "+r.Path, fmt.Sprint(r.Header.Values(name)), "["+expected+"]")
		}
	}
}

func TestConfiguredHeadersReachOnlyTheirOrigins(t *testing.T) {
	f := newFleet(t)
	f.Env = append(f.Env, "ISSUER_KEY="+gatewaySecret+"-issuer")
	f.Configure("issuer %s\nheader x-gateway \"Bearer {file.%s}\"\nissuer_header X-Issuer {env.ISSUER_KEY}",
		f.Issuer.URL, harness.WriteFile(t, "key", gatewaySecret+"\r\n"))
	// A third origin serves the resource metadata, after a redirect, and the revocation endpoint.
	other := servers.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { servers.WriteJSON(w, http.StatusOK, f.Notes.Metadata()) }))
	t.Cleanup(other.Close)
	f.Notes.Intercept(servers.ResourceMetadataPath, servers.ReplyWith(http.StatusFound, "", "Location", other.URL+"/metadata"))
	f.Issuer.Intercept(servers.IssuerMetadataPath, setField("revocation_endpoint", other.URL+"/revoke"))
	// The fleet fails the test if the echoed value reaches the agent.
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		w.Header().Set("X-Gateway", r.Header.Get("X-Gateway"))
		next.ServeHTTP(w, r)
	})
	s := f.Start()
	mustRunCommand(t, s, "check", "notes")
	s.Connect("alice")
	f.Issuer.InvalidateAccessTokens()
	assertContains(t, "the reply", s.Post("alice", initializeRequest, "X-Gateway", "forged", "Connection", "X-Gateway").Body, "serverInfo")
	s.Post("alice", initializeRequest, "X-Gateway", "forged")
	s.Disconnect("alice")
	harness.WaitUntil(t, "the revocation", func() bool { return len(other.Requests("/revoke")) > 0 })

	assertRequestHeader(t, f.Notes.Server, "X-Gateway", "Bearer "+gatewaySecret, servers.MCPPath, "/.well-known")
	assertRequestHeader(t, f.Notes.Server, "X-Issuer", "", "/")
	assertRequestHeader(t, f.Issuer.Server, "X-Issuer", gatewaySecret+"-issuer", "/.well-known", "/register", "/token")
	assertRequestHeader(t, f.Issuer.Server, "X-Gateway", "", "/")
	assertRequestHeader(t, other, "X-Gateway", "", "/metadata", "/revoke")
	assertRequestHeader(t, other, "X-Issuer", "", "/metadata", "/revoke")
}

func TestIssuerOnTheUpstreamOriginGetsBothHeaderSets(t *testing.T) {
	f := newFleet(t)
	f.Configure("issuer %[1]s\nauthorization_endpoint %[2]s/authorize\ntoken_endpoint %[1]s/token\nregistration_endpoint %[2]s/register\n"+
		"metadata_issuer %[2]s\nheader X-A upstream\nheader X-B upstream\nissuer_header X-B issuer", f.Notes.URL, f.Issuer.URL)
	f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", []string{f.Notes.URL}))
	issuerProxy := httputil.NewSingleHostReverseProxy(harness.Must(url.Parse(f.Issuer.URL))(t))
	f.Notes.Intercept("/token", func(w http.ResponseWriter, r *http.Request, _ http.Handler) { issuerProxy.ServeHTTP(w, r) })
	s := f.Start()
	s.Connect("alice")
	s.NewAgent("alice").AssertAccount("alice")

	assertRequestHeader(t, f.Notes.Server, "X-A", "upstream", "/token", servers.MCPPath, servers.ResourceMetadataPath)
	assertRequestHeader(t, f.Notes.Server, "X-B", "upstream", servers.MCPPath, servers.ResourceMetadataPath)
	assertRequestHeader(t, f.Notes.Server, "X-B", "issuer", "/token")
	assertRequestHeader(t, f.Issuer.Server, "X-B", "issuer", "/register")
}

func TestHeaderFileIsRotatedWithoutARestart(t *testing.T) {
	f := newFleet(t)
	path := harness.WriteFile(t, "key", gatewaySecret+"-1")
	f.Configure("header X-Gateway {file.%s}", path)
	f.Notes.SetOptions(servers.MCPOptions{PublicMethods: []string{"*"}, Stateless: true})
	s := f.Start()
	getSentValue := func() string {
		s.Post("alice", formatRequest("ping"))
		return last(f.Notes.Requests(servers.MCPPath)).Header.Get("X-Gateway")
	}

	overwriteFile(t, path, gatewaySecret+"\nsecond line")
	harness.WaitUntil(t, "a warning", func() bool {
		assertEqual(t, "the value while the file is invalid", getSentValue(), gatewaySecret+"-1")
		return hasLogged(s, "`header X-Gateway` cannot be read")
	})
	assertCommandFails(t, runCommand(t, s, "validate", "--config", s.ConfigPath()), "X-Gateway", "line break")
	overwriteFile(t, path, gatewaySecret+"-{env.HOME}")
	harness.WaitUntil(t, "the new value", func() bool { return getSentValue() == gatewaySecret+"-{env.HOME}" })
}

func TestUnsupportedPlaceholderFailsValidation(t *testing.T) {
	f := newFleet(t)
	f.Store = "store memory"
	f.Upstreams = "upstream notes " + f.Notes.Endpoint() + "?t={header.X}"
	s := f.NewSidecar()
	assertCommandFails(t, runCommand(t, s, "validate", "--config", s.ConfigPath()), "upstream notes url", "{header.X} is not expanded", "Caddyfile:7")

	config := harness.WriteFile(t, "config.json", `{"apps":{"mcp_sidecar":{"store":"memory","upstreams":[{"name":"notes","url":"`+f.Notes.Endpoint()+`","scopes":["{vars.scope}"]}]}}}`)
	assertCommandFails(t, runCommand(t, s, "validate", "--config", config), "upstream notes scopes", "{vars.scope} is not expanded")
}

func hasLogged(s *harness.Sidecar, text string) bool { return strings.Contains(s.Output(), text) }
