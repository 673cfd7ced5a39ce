package tests

import (
	"encoding/base64"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestNestedTokenIsUsedAndRotates(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept("/token", servers.EditJSON(func(d servers.Document) {
		nested := maps.Clone(d)
		clear(d)
		d["ok"], d["authed_user"] = true, nested
	}))
	s := f.Start()
	assertConsentAndRefresh(f, s)
	f.Issuer.InvalidateAccessTokens()
	s.NewAgent("alice").AssertAccount("alice")
}

func TestJWTExpirySchedulesTheRefresh(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept("/token", servers.EditJSON(func(d servers.Document) {
		claims := fmt.Appendf(nil, `{"exp":%d}`, time.Now().Unix()+2)
		d["access_token"] = "e30." + base64.RawURLEncoding.EncodeToString(claims) + ".x"
		delete(d, "expires_in")
	}))
	s := f.Start()
	s.Connect("alice")
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}")) // never a 401
	harness.WaitUntil(t, "a refresh", func() bool {
		s.Post("alice", formatRequest("ping"))
		return s.SumMetric("token_requests_total", `trigger="expiry"`, `outcome="success"`) > 0
	})
}

func TestTokenThatIsNotABearerTokenIsMisconfigured(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")
	f.Issuer.Intercept("/token", setField("token_type", "N_A"))
	page := openConnectLink(f, s, "bob")
	assertEqual(t, "a consent", summarizePage(page), "502 misconfigured")
	assertContains(t, "the page", page.Body, "N_A")

	f.Issuer.InvalidateAccessTokens()
	alice.AssertError("whoami", "misconfigured", "N_A")
	f.Issuer.Intercept("/token", nil)
	harness.WaitUntil(t, "the rotated refresh token to work", func() bool { return alice.Call("whoami").Text == "alice" })
}

func TestRevocationWaitsForTheLastGrantOfAClient(t *testing.T) {
	f := newFleet(t)
	configureClient(f, "")
	drive := f.NewMCP(f.Issuer)
	f.Upstreams += strings.NewReplacer("upstream notes", "upstream drive", f.Notes.Endpoint(), drive.Endpoint()).Replace(f.Upstreams)
	s := f.Start()
	s.Connect("alice")
	s.Connect("bob")
	f.Issuer.AddClient(servers.Client{ID: "ours", Secret: specialCharacterSecret, Method: "client_secret_basic", RedirectURI: f.CallbackURL("drive")})
	s.ConnectTo("drive", "alice")

	s.Disconnect("alice")
	assertEqual(t, "revocations while alice has another grant", len(f.Issuer.Requests("/revoke")), 0)
	s.NewAgent("alice").AssertError("whoami", "consent_required")
	s.Disconnect("bob")
	assertEqual(t, "revocations after bob's only grant", len(f.Issuer.Requests("/revoke")), 1)
	s.Do(http.MethodDelete, s.URL("/_sidecar/connections/drive"), "", userHeader("alice")...)
	assertEqual(t, "revocations after alice's last grant", len(f.Issuer.Requests("/revoke")), 2)
}
