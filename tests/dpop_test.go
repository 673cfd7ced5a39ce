package tests

import (
	"crypto/rand"
	"net/http"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestDPoPAcrossReplicasWithNonces(t *testing.T) {
	f := newFleet(t)
	f.Issuer.SetOptions(servers.IssuerOptions{Nonce: "issuer-1"})
	f.Notes.SetOptions(servers.MCPOptions{DPoP: true, Nonce: "server-1"})
	a, b := f.Start(), f.Start()
	a.Connect("alice")
	a.Connect("bob")
	onA, onB := a.NewAgent("alice"), b.NewAgent("alice")
	a.NewAgent("bob").AssertAccount("bob")

	retries := b.SumMetric("retries_total")

	// Both nonces change, and the token is revoked: two nonce challenges, one refresh, one retry.
	f.Issuer.SetOptions(servers.IssuerOptions{Nonce: "issuer-2"})
	f.Notes.SetOptions(servers.MCPOptions{DPoP: true, Nonce: "server-2"})
	f.Issuer.InvalidateAccessTokens()
	onB.AssertAccount("alice")
	assertEqual(t, "refresh requests, one for the nonce", countRefreshes(f), 2)
	assertEqual(t, "refreshes", b.SumMetric("token_requests_total", `grant="refresh_token"`, `outcome="success"`), 1)
	assertEqual(t, "retries", b.SumMetric("retries_total")-retries, 1)
	onA.AssertAccount("alice")

	before := len(f.Notes.Requests("/"))
	onA.AssertAccount("alice")
	assertEqual(t, "sends once the nonce is known", len(f.Notes.Requests("/"))-before, 1)
}

func TestSecondNonceChallengeIsAnError(t *testing.T) {
	f := newFleet(t)
	f.Configure("dpop")
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")

	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		servers.ReplyWith(http.StatusUnauthorized, "", "WWW-Authenticate", `DPoP error="use_dpop_nonce"`, "DPoP-Nonce", rand.Text())(w, r, nil)
	})
	before := len(f.Notes.Requests("/"))
	alice.AssertError("whoami", "upstream_unavailable", "nonce")
	assertEqual(t, "sends", len(f.Notes.Requests("/"))-before, 2)
	assertEqual(t, "refreshes", countRefreshes(f), 0)
	f.Notes.Intercept(servers.MCPPath, nil)

	f.Issuer.InvalidateAccessTokens()
	f.Issuer.Intercept("/token", func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		servers.ReplyWith(http.StatusBadRequest, `{"error":"use_dpop_nonce"}`, "DPoP-Nonce", rand.Text())(w, r, nil)
	})
	alice.AssertError("whoami", "issuer_unavailable", "use_dpop_nonce")
	assertEqual(t, "refresh requests", countRefreshes(f), 2)
}

func TestDPoPIsDisabledByDefault(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	assertConsentAndRefresh(f, s)
	for _, r := range append(f.Notes.Requests("/"), f.Issuer.Requests("/")...) {
		assertEqual(t, "a proof", r.Header.Get("DPoP"), "")
	}

	// A grant that exists is bound at its next refresh.
	f.Configure("dpop")
	s.Reload()
	f.Issuer.InvalidateAccessTokens()
	f.Notes.SetOptions(servers.MCPOptions{DPoP: true})
	s.NewAgent("alice").AssertAccount("alice")

	f.Issuer.Intercept("/token", setField("token_type", "Bearer"))
	page := f.Open(servers.NewBrowser("bob"), s.GetConnection("bob", "notes").ConnectURL)
	assertEqual(t, "an issuer that does not bind", summarizePage(page), "502 misconfigured")
}

func TestDPoPWithClientCredentials(t *testing.T) {
	f := newFleet(t)
	configureClient(f, "grant client_credentials")
	f.Notes.SetOptions(servers.MCPOptions{DPoP: true, Nonce: "n"})
	f.Start().NewAgent("job").AssertAccount("ours")
	f.Start().NewAgent("job").AssertAccount("ours")
	assertEqual(t, "token requests", len(f.Issuer.Requests("/token")), 1)
}
