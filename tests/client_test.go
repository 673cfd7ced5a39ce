package tests

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// specialCharacterSecret contains the characters that the client authentication methods encode differently.
const specialCharacterSecret = servers.SecretPrefix + "a+b/c= {env.HOME}:"

// configureClient pre-registers a client, and returns the path of its secret file.
func configureClient(f *harness.Fleet, settings string) string {
	f.Issuer.AddClient(servers.Client{ID: "ours", Secret: specialCharacterSecret, Method: "client_secret_basic", RedirectURI: f.CallbackURL("notes")})
	file := harness.WriteFile(f.T, "secret", specialCharacterSecret+"\n")
	f.Configure("issuer %s\nclient_id ours\nclient_secret {file.%s}\n%s", f.Issuer.URL, file, settings)
	return file
}

func countRegistrations(f *harness.Fleet) int { return len(f.Issuer.Requests("/register")) }

func TestFleetRegistersOnceAndOnceMoreAfterInvalidClient(t *testing.T) {
	f := newFleet(t)
	fleet := []*harness.Sidecar{f.Start(), f.Start(), f.Start()}
	connectAllUsers := func() {
		var users sync.WaitGroup
		for i := range 6 {
			users.Go(func() {
				user, s := fmt.Sprint("user", i), fleet[i%3]
				reply, err := s.TryDo(http.MethodPost, s.URL("/notes"), formatRequest("resources/read"), "X-End-User", user)
				var rejection struct {
					Error struct{ Data servers.ErrorDetails }
				}
				if err != nil || json.Unmarshal([]byte(reply.Body), &rejection) != nil {
					t.Error(reply, err)
					return
				}
				page, err := servers.NewBrowser(user).Open(t.Context(), rejection.Error.Data.ConnectURL)
				if err != nil || page.Status != http.StatusOK {
					t.Error(reply, page, err)
				}
			})
		}
		users.Wait()
	}
	connectAllUsers()
	assertEqual(t, "registrations", countRegistrations(f), 1)
	assertContains(t, "the registration", f.Issuer.Requests("/register")[0].Body, `"client_secret_post"`, `"refresh_token"`, f.CallbackURL("notes"))

	f.Issuer.DeleteClients()
	f.Issuer.InvalidateAccessTokens()
	connectAllUsers()
	assertEqual(t, "registrations", countRegistrations(f), 2)
	fleet[0].NewAgent("user0").AssertAccount("user0")

	// Registrations are rate-limited at an issuer that repeatedly deletes its clients.
	f.Issuer.DeleteClients()
	f.Issuer.InvalidateAccessTokens()
	link := fleet[0].NewAgent("user0").AssertError("whoami", "consent_required").ConnectURL
	assertEqual(t, "a third registration within a minute", summarizePage(f.Open(servers.NewBrowser("user0"), link)), "502 misconfigured")
	assertEqual(t, "registrations", countRegistrations(f), 2)
}

func TestClientUsesOneAuthMethod(t *testing.T) {
	basic := func(credentials string) string {
		return "Basic " + base64.StdEncoding.EncodeToString([]byte(credentials))
	}
	escaped := basic("ours:" + url.QueryEscape(specialCharacterSecret))
	for name, c := range map[string]struct {
		setting  string
		listed   []string
		expected string // Authorization, client_id and client_secret
	}{
		"by default":        {"", nil, escaped + " [] []"},
		"as listed":         {"", []string{"client_secret_post"}, " [ours] [" + specialCharacterSecret + "]"},
		"post":              {"client_auth post", nil, " [ours] [" + specialCharacterSecret + "]"},
		"basic, unescaped":  {"client_auth basic_unescaped", nil, basic("ours:"+specialCharacterSecret) + " [] []"},
		"basic, with an id": {"client_auth basic_with_id", nil, escaped + " [ours] []"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			configureClient(f, c.setting)
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("token_endpoint_auth_methods_supported", c.listed))
			f.Issuer.Intercept("/token", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				r.PostForm.Del("client_id")
				r.PostForm.Del("client_secret")
				r.Header.Set("Authorization", escaped)
				next.ServeHTTP(w, r)
			})
			assertConsentAndRefresh(f, f.Start())
			requests := f.Issuer.Requests("/token")
			assertEqual(t, "token requests", len(requests), 2)
			for _, r := range requests {
				assertEqual(t, "credentials", fmt.Sprintf("%s %v %v", r.Header.Get("Authorization"), r.Form["client_id"], r.Form["client_secret"]), c.expected)
			}
			assertEqual(t, "registrations", countRegistrations(f), 0)
			assertNotContains(t, "Vault", f.Vault.DumpRows(t, harness.Mount, f.Prefix), specialCharacterSecret[:10])
		})
	}
}

func TestRegistrationResponseOverridesTheAuthMethod(t *testing.T) {
	for _, method := range []string{"none", "client_secret_post"} {
		t.Run(method, func(t *testing.T) {
			f := newFleet(t)
			f.Issuer.Intercept("/register", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				body := fmt.Sprintf(`{"redirect_uris":[%q],"token_endpoint_auth_method":%q}`, f.CallbackURL("notes"), method)
				next.ServeHTTP(w, httptest.NewRequestWithContext(r.Context(), http.MethodPost, "/register", strings.NewReader(body)))
			})
			assertConsentAndRefresh(f, f.Start())
		})
	}
}

func TestExpiredClientSecretIsReplacedAndKeepsGrants(t *testing.T) {
	f := newFleet(t)
	advertiseAuthMethods(f, "client_secret_post")
	s := f.Start()
	s.Connect("alice")
	f.Vault.EditRow(t, f.Vault.ListKeys(t, harness.Mount, f.Prefix+"/clients")[0], func(row string) string {
		return strings.Replace(row, `"issuer"`, `"secret_expires":"2020-01-01T00:00:00Z","issuer"`, 1)
	})
	f.Issuer.Intercept("/register", setField("client_secret_expires_at", fmt.Sprint(time.Now().Add(time.Hour).Unix())))
	s.Connect("bob")
	s.Connect("carol")
	assertEqual(t, "registrations", countRegistrations(f), 2)
	assertContains(t, "the new client", f.Vault.DumpRows(t, harness.Mount, f.Prefix+"/clients"), `"secret_expires":"`+time.Now().Add(time.Hour).UTC().Format("2006"))
	f.Issuer.InvalidateAccessTokens()
	s.NewAgent("alice").AssertAccount("alice")
}

func TestUnavailableRegistrationReportsTheRedirectURI(t *testing.T) {
	for name, setUp := range map[string]func(*harness.Fleet){
		"absent": func(f *harness.Fleet) {
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("registration_endpoint", nil))
		},
		"rejected": func(f *harness.Fleet) {
			f.Issuer.Intercept("/register", servers.ReplyWith(http.StatusForbidden, "Forbidden"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			setUp(f)
			for _, s := range []*harness.Sidecar{f.Start(), f.Start()} {
				for range 3 {
					reply := s.Post("alice", harness.FormatToolCall("whoami"))
					assertEqual(t, "the response", summarizeReply(reply), "200 misconfigured")
					assertContains(t, "the message", reply.Body, "Step registration", "`client_id`", f.CallbackURL("notes"))
				}
			}
			assertEqual(t, "at most one attempt", countRegistrations(f) <= 1, true)
		})
	}
}

func TestClientDocument(t *testing.T) {
	for name, c := range map[string]struct {
		setting               string
		registers             bool
		expectedRegistrations int
	}{
		"where there is no registration": {"", false, 0},
		"preferred by the setting":       {"client_document", true, 0},
		"not by default":                 {"", true, 1},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			frontProxy := httptest.NewTLSServer(httputil.NewSingleHostReverseProxy(harness.Must(url.Parse(f.Origin))(t)))
			defer frontProxy.Close()
			f.PublicURL = frontProxy.URL + "/mcp"
			f.Configure("%s", c.setting)
			f.Issuer.SetOptions(servers.IssuerOptions{DocumentClient: frontProxy.Client()})
			if !c.registers {
				f.Issuer.Intercept(servers.IssuerMetadataPath, setField("registration_endpoint", nil))
			}
			s, browser := f.Start(), servers.NewBrowser("alice")
			browser.Client.Transport = frontProxy.Client().Transport

			start := harness.Must(browser.OpenUntil(t.Context(), s.GetConnection("alice", "notes").ConnectURL, "/authorize"))(t)
			assertContains(t, "the flow's cookie", start.Header.Get("Set-Cookie"), "Secure", "HttpOnly", "SameSite=Lax", "Path=/mcp/callback/notes")
			assertEqual(t, "the consent", summarizePage(f.Open(browser, start.URL.String())), "200")
			f.Issuer.InvalidateAccessTokens()
			s.NewAgent("alice").AssertAccount("alice")
			assertEqual(t, "registrations", countRegistrations(f), c.expectedRegistrations)
			assertEqual(t, "the document is the client", start.URL.Query().Get("client_id") == f.PublicURL+"/client/notes.json", c.expectedRegistrations == 0)
			assertContains(t, "the document", f.Open(browser, f.PublicURL+"/client/notes.json").Body, `"redirect_uris":["`+f.CallbackURL("notes")+`"]`)
		})
	}
}

func TestGrantIsRefreshedOnlyWithItsOwnClient(t *testing.T) {
	f := newFleet(t)
	configureClient(f, "")
	s, original := f.Start(), f.Upstreams
	s.Connect("alice")
	alice := s.NewAgent("alice")

	f.Upstreams = strings.Replace(original, "client_id ours", "client_id another", 1)
	s.Reload()
	f.Issuer.InvalidateAccessTokens()
	alice.AssertError("whoami", "consent_required")
	assertEqual(t, "refreshes", len(f.Issuer.TokenRequests("refresh_token")), 0)

	f.Upstreams = original
	s.Reload()
	alice.AssertAccount("alice")
}

func TestNewClientSettingsKeepExistingGrants(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")
	reloadWith := func(settings string, args ...any) {
		f.Configure(settings, args...)
		s.Reload()
		f.Issuer.InvalidateAccessTokens()
	}
	key := harness.Must(x509.MarshalPKCS8PrivateKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))))(t)
	reloadWith("issuer %s\nclient_id ours\nclient_auth private_key_jwt\nprivate_key %s", f.Issuer.URL,
		harness.WriteFile(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))))
	alice.AssertAccount("alice")

	reloadWith("client_auth basic") // the issuer rejects this method for the client
	alice.AssertError("whoami", "misconfigured", "`client_auth`")
	reloadWith("")
	harness.WaitUntil(t, "the grant to work", func() bool { return alice.Call("whoami").Text == "alice" })
}
