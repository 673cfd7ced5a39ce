package tests

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func userHeader(user string) []string { return []string{"X-End-User", user} }

// configureExchangeGrant configures a grant that exchanges the user's JWT.
func configureExchangeGrant(f *harness.Fleet, provider *servers.Provider, grant string) {
	settings := "grant " + grant
	if grant == "id_jag" {
		settings += fmt.Sprintf("\nidp_issuer %s\nidp_client_id %s", provider.URL, servers.AgentAudience)
	}
	configureClient(f, settings)
	f.Upstreams += formatAgentJWTConfig(provider, "")
	f.Issuer.SetOptions(servers.IssuerOptions{TrustedProvider: provider})
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
}

func TestAutomaticGrants(t *testing.T) {
	type callers struct {
		headers  [2][]string
		accounts [2]string
		tokens   int // the expected number of token requests
	}
	for name, setUp := range map[string]func(*harness.Fleet, *servers.Provider) callers{
		"client_credentials": func(f *harness.Fleet, _ *servers.Provider) callers {
			configureClient(f, "grant client_credentials")
			return callers{[2][]string{userHeader("alice"), nil}, [2]string{"ours", "ours"}, 1}
		},
		"jwt_bearer": func(f *harness.Fleet, provider *servers.Provider) callers {
			f.Issuer.AddClient(servers.Client{ID: "ours", Method: "none"})
			f.Issuer.SetOptions(servers.IssuerOptions{TrustedProvider: provider})
			file := harness.WriteFile(f.T, "token", provider.SignJWT("workload", servers.Document{"aud": f.Issuer.URL}))
			f.Configure("grant jwt_bearer %s\nissuer %s\nclient_id ours", file, f.Issuer.URL)
			return callers{[2][]string{userHeader("alice"), nil}, [2]string{"workload", "workload"}, 1}
		},
		"token_exchange": func(f *harness.Fleet, provider *servers.Provider) callers {
			configureExchangeGrant(f, provider, "token_exchange")
			return callers{[2][]string{bearerHeader(provider.SignJWT("alice", nil)), bearerHeader(provider.SignJWT("bob", nil))}, [2]string{"alice", "bob"}, 2}
		},
		"on_behalf_of": func(f *harness.Fleet, provider *servers.Provider) callers {
			configureExchangeGrant(f, provider, "on_behalf_of")
			return callers{[2][]string{bearerHeader(provider.SignJWT("alice", nil)), bearerHeader(provider.SignJWT("bob", nil))}, [2]string{"alice", "bob"}, 2}
		},
		"id_jag": func(f *harness.Fleet, provider *servers.Provider) callers {
			configureExchangeGrant(f, provider, "id_jag")
			return callers{[2][]string{bearerHeader(provider.SignJWT("alice", nil)), bearerHeader(provider.SignJWT("bob", nil))}, [2]string{"alice", "bob"}, 2}
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			c := setUp(f, newProvider(t))
			f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
			fleet := []*harness.Sidecar{f.Start(), f.Start()}
			assertAllCalls := func(expected [2]string) {
				t.Helper()
				for _, s := range fleet {
					for i, header := range c.headers {
						assertEqual(t, "whoami", callWhoami(t, s, header...), expected[i])
					}
				}
			}
			tokenRequests := func() int { return len(f.Issuer.Requests("/token")) }

			assertAllCalls(c.accounts)
			assertEqual(t, "token requests", tokenRequests(), c.tokens)
			assertEqual(t, "scope", last(f.Issuer.Requests("/token")).Form.Get("scope"), servers.ReadScope)
			status := fleet[0].Do(http.MethodGet, fleet[0].URL("/_sidecar/connections"), "", c.headers[0]...)
			assertContains(t, "status", status.Body, `"state":"connected"`, `"connect_url":""`)

			f.Issuer.InvalidateAccessTokens()
			assertAllCalls(c.accounts)
			assertEqual(t, "token requests after a 401", tokenRequests(), 2*c.tokens)

			f.Notes.SetOptions(servers.MCPOptions{Stateless: true, Audience: "https://other.example"})
			for range 10 {
				assertAllCalls([2]string{"200 token_rejected", "200 token_rejected"})
			}
			assertEqual(t, "token requests after 40 calls to a wrong audience", tokenRequests(), 3*c.tokens)
			assertEqual(t, "counted", fleet[0].SumMetric("token_requests_total", `grant="`+last(f.Issuer.Requests("/token")).Form.Get("grant_type")+`"`), float64(3*c.tokens))
			f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
			assertAllCalls(c.accounts)

			other := f.Vault.DumpRows(t, harness.Mount, f.Prefix) + fmt.Sprint(f.Notes.Requests("/")) + fleet[0].Output()
			if name == "id_jag" {
				assertNotContains(t, "the server's issuer", fmt.Sprint(f.Issuer.Requests("/")), strings.TrimPrefix(c.headers[0][1], "Bearer "))
			}
			assertNotContains(t, "Vault, the upstream and the log", other, "eyJ", servers.SecretPrefix+"refresh")
			assertEqual(t, "authorization requests", len(f.Issuer.Requests("/authorize")), 0)
		})
	}
}

func TestServiceGrantIsIsolatedFromUsersAndBrowsers(t *testing.T) {
	f := newFleet(t)
	configureClient(f, "grant client_credentials")
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	assertEqual(t, "with no header", callWhoami(t, s), "ours")
	assertEqual(t, "from a web page", callWhoami(t, s, "Origin", "https://evil.example"), "403 no_user")
	s.Disconnect("alice")
	assertEqual(t, "after a user's disconnect", callWhoami(t, s), "ours")
	assertEqual(t, "token requests", len(f.Issuer.Requests("/token")), 1)
	s.NewAgentFor("notes", "alice", servers.AgentOptions{}).AssertError("write_note", "misconfigured", servers.WriteScope, "`scopes`")

	// With the authorization code grant, the same header finds no grant.
	configureClient(f, "")
	s.Reload()
	assertEqual(t, "a user named as the client", callWhoami(t, s, userHeader("ours")...), "200 consent_required")
	assertEqual(t, "no user", callWhoami(t, s), "403 no_user")
}

func TestPrivateKeyJWT(t *testing.T) {
	_, edKey, _ := ed25519.GenerateKey(rand.Reader)
	for name, key := range map[string]crypto.Signer{
		"RSA":     harness.Must(rsa.GenerateKey(rand.Reader, 2048))(t),
		"ECDSA":   harness.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t),
		"Ed25519": edKey,
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			text := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: harness.Must(x509.MarshalPKCS8PrivateKey(key))(t)})
			file := harness.WriteFile(t, "key.pem", "\ufeff"+strings.ReplaceAll(string(text), "\n", "\r\n"))
			f.Issuer.AddClient(servers.Client{ID: "ours", Method: "private_key_jwt", Key: key.Public()})
			f.Configure("grant client_credentials\nissuer %s\nclient_id ours\nprivate_key %s", f.Issuer.URL, file)
			f.Start().NewAgent("job").AssertAccount("ours")
		})
	}
}

func TestAssertionFileIsReadOnEachUse(t *testing.T) {
	f, provider := newFleet(t), newProvider(t)
	f.Issuer.AddClient(servers.Client{Method: "none"})
	f.Issuer.SetOptions(servers.IssuerOptions{TrustedProvider: provider})
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	file := harness.WriteFile(t, "token", provider.SignJWT("workload", servers.Document{"aud": "elsewhere"}))
	f.Configure("grant jwt_bearer %s\nissuer %s", file, f.Issuer.URL)
	s := f.Start()
	assertEqual(t, "a rejected assertion", callWhoami(t, s), "200 misconfigured")
	overwriteFile(t, file, provider.SignJWT("workload", servers.Document{"aud": f.Issuer.URL}))
	harness.WaitUntil(t, "the new assertion", func() bool { return callWhoami(t, s) == "workload" })
}

func TestNoJWTFromBeforeARevocationIsExchanged(t *testing.T) {
	for _, grant := range []string{"token_exchange", "id_jag"} {
		t.Run(grant, func(t *testing.T) {
			f, provider := newFleet(t), newProvider(t)
			configureExchangeGrant(f, provider, grant)
			s := f.Start()
			earlier := servers.Document{"iat": time.Now().Add(-time.Minute).Unix()}
			alice, carol := bearerHeader(provider.SignJWT("alice", earlier)), bearerHeader(provider.SignJWT("carol", earlier))
			assertEqual(t, "before", callWhoami(t, s, alice...), "alice")

			mustRunCommand(t, s, "grants", "revoke", "--user", "alice")
			mustRunCommand(t, s, "grants", "revoke", "--user", "carol") // who has no grant yet
			baselineCount := len(f.Issuer.Requests("/token")) + len(provider.Requests("/token"))
			assertEqual(t, "the old JWT", callWhoami(t, s, alice...), "403 no_user")
			assertEqual(t, "one never used", callWhoami(t, s, carol...), "403 no_user")
			assertEqual(t, "one with no iat", callWhoami(t, s, bearerHeader(provider.SignJWT("alice", servers.Document{"iat": nil}))...), "403 no_user")
			assertEqual(t, "exchanges", len(f.Issuer.Requests("/token"))+len(provider.Requests("/token"))-baselineCount, 0)

			later := servers.Document{"iat": time.Now().Add(2 * time.Second).Unix()}
			assertEqual(t, "a new JWT", callWhoami(t, s, bearerHeader(provider.SignJWT("alice", later))...), "alice")
			assertEqual(t, "the old JWT, now that there is a token", callWhoami(t, s, alice...), "403 no_user")
			assertEqual(t, "another user's old JWT", callWhoami(t, s, bearerHeader(provider.SignJWT("bob", earlier))...), "bob")
		})
	}
}

func TestUserKey(t *testing.T) {
	f := newFleet(t)
	const aliceKey, bobKey, renewed = servers.SecretPrefix + "key-a", servers.SecretPrefix + "key-b", servers.SecretPrefix + "key-a2"
	f.Notes.SetOptions(servers.MCPOptions{APIKeys: map[string]string{aliceKey: "alice", bobKey: "bob"}})
	f.Configure("grant user_key\nkey_header X-Api-Key")
	s, _ := f.Start(), f.Start()
	submitKey := func(user, key string) string {
		return summarizePage(harness.Must(servers.NewBrowser(user).Submit(t.Context(), f.Origin, f.PublicURL+"/connect/notes", url.Values{"key": {key}}))(t))
	}

	alice := s.NewAgentFor("notes", "alice", servers.AgentOptions{NoStream: true})
	assertContains(t, "the link's page", f.Open(servers.NewBrowser("alice"), alice.AssertError("whoami", "consent_required").ConnectURL).Body, `type="password"`)
	assertContains(t, "the connections page", f.Open(servers.NewBrowser("alice"), f.PublicURL+"/").Body, `type="password"`)
	form := url.Values{"key": {aliceKey}, "as": regexp.MustCompile(`name="as" value="(\w+)"`).FindStringSubmatch(f.Open(servers.NewBrowser("alice"), f.PublicURL+"/").Body)[1:]}
	assertEqual(t, "alice's form submitted by bob", summarizePage(harness.Must(servers.NewBrowser("bob").Submit(t.Context(), f.Origin, f.PublicURL+"/connect/notes", form))(t)), "403 wrong_user")
	assertEqual(t, "two lines", submitKey("alice", aliceKey+"\r\nX-Injected: 1"), "400 bad_key")
	assertEqual(t, "submitting keys", submitKey("alice", " "+aliceKey+"\n")+submitKey("bob", bobKey), "200200")
	alice.AssertAccount("alice")
	s.NewAgent("bob").AssertAccount("bob")

	f.Notes.SetOptions(servers.MCPOptions{APIKeys: map[string]string{renewed: "alice", bobKey: "bob"}})
	before := len(f.Notes.Requests("/"))
	for range 10 {
		alice.AssertError("whoami", "consent_required")
	}
	assertEqual(t, "sends for ten rejected calls", len(f.Notes.Requests("/"))-before, 10)
	assertEqual(t, "state", s.GetConnection("alice", "notes").State, "needs_consent")

	f.Notes.SetOptions(servers.MCPOptions{APIKeys: map[string]string{aliceKey: "alice", renewed: "alice"}})
	alice.AssertAccount("alice")
	harness.WaitUntil(t, "status to show that the key works again", func() bool { return s.GetConnection("alice", "notes").State == "connected" })
	submitKey("alice", renewed)
	alice.AssertAccount("alice")
	assertNotContains(t, "Vault", f.Vault.DumpRows(t, harness.Mount, f.Prefix), aliceKey+`"`)
	assertEqual(t, "OAuth requests", len(f.Issuer.Requests("/"))+len(f.Notes.Requests("/.well-known")), 0)
}

func TestSharedKey(t *testing.T) {
	f := newFleet(t)
	const first, second = servers.SecretPrefix + "one", servers.SecretPrefix + "two"
	file := harness.WriteFile(t, "key", first+"\r\n")
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true, APIKeys: map[string]string{first: "job"}})
	f.Configure("grant shared_key %s\nkey_header X-Api-Key", file)
	s := f.Start()
	assertEqual(t, "two callers", callWhoami(t, s, userHeader("alice")...)+" "+callWhoami(t, s, "X-Api-Key", "the agent's own"), "job job")

	f.Notes.SetOptions(servers.MCPOptions{Stateless: true, APIKeys: map[string]string{second: "job"}})
	before := len(f.Notes.Requests("/"))
	for range 10 {
		assertEqual(t, "a rejected key", callWhoami(t, s), "200 token_rejected")
	}
	assertEqual(t, "sends for ten rejected calls", len(f.Notes.Requests("/"))-before, 10)
	overwriteFile(t, file, second)
	assertEqual(t, "the next call after the file changes", callWhoami(t, s), "job")
	assertNotContains(t, "Vault", f.Vault.DumpRows(t, harness.Mount, f.Prefix), servers.SecretPrefix)

	f.Configure("grant shared_key %s", file)
	s.Reload()
	callWhoami(t, s)
	assertEqual(t, "the default header", last(f.Notes.Requests("/")).Header.Get("Authorization"), "Bearer "+second)
}
