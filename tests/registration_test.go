package tests

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

type registrationRequest struct {
	Method string `json:"token_endpoint_auth_method"`
	Scope  string `json:"scope"`
}

func readRegistration(r *http.Request) (request registrationRequest) {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	_ = json.Unmarshal(body, &request) // the issuer reports an invalid body
	return request
}

// listRegistrations returns the method and scope of each registration request.
func listRegistrations(f *harness.Fleet) (all []registrationRequest) {
	for _, r := range f.Issuer.Requests("/register") {
		all = append(all, readRegistration(&http.Request{Body: io.NopCloser(strings.NewReader(r.Body))}))
	}
	return all
}

func redirectWithError(w http.ResponseWriter, r *http.Request, f *harness.Fleet, code string) {
	query := url.Values{"error": {code}, "state": {r.FormValue("state")}, "iss": {f.Issuer.URL}}
	http.Redirect(w, r, r.FormValue("redirect_uri")+"?"+query.Encode(), http.StatusFound)
}

// allowOnlyRegisteredScopes makes the issuer limit each client to its registered scopes.
func allowOnlyRegisteredScopes(f *harness.Fleet) (scopesByClient *sync.Map) {
	scopesByClient = new(sync.Map)
	f.Issuer.Intercept("/register", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		scope := readRegistration(r).Scope
		servers.EditJSON(func(d servers.Document) { scopesByClient.Store(d["client_id"], scope) })(w, r, next)
	})
	f.Issuer.Intercept("/authorize", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		stored, _ := scopesByClient.Load(r.FormValue("client_id"))
		registered := strings.Fields(fmt.Sprint(stored))
		if slices.ContainsFunc(strings.Fields(r.FormValue("scope")), func(s string) bool { return !slices.Contains(registered, s) }) {
			redirectWithError(w, r, f, "invalid_scope")
			return
		}
		next.ServeHTTP(w, r)
	})
	return scopesByClient
}

func TestRejectedRegistrationFallsBack(t *testing.T) {
	const post, public = "client_secret_post", "none"
	for name, c := range map[string]struct {
		isRefused func(registrationRequest) bool
		status    int
		body      string
		expected  []registrationRequest
	}{
		"to a public client": {func(r registrationRequest) bool { return r.Method != public }, 400, `{"error":"invalid_client_metadata"}`,
			[]registrationRequest{{post, "notes:read"}, {public, "notes:read"}}},
		"to no scope": {func(r registrationRequest) bool { return r.Scope != "" }, 400, `{"error":"invalid_client_metadata","error_description":"Unknown scopes"}`,
			[]registrationRequest{{post, "notes:read"}, {post, ""}}},
		"to no scope, after a 403": {func(r registrationRequest) bool { return r.Scope != "" }, 403, `{"error":"insufficient_scope"}`,
			[]registrationRequest{{post, "notes:read"}, {post, ""}}},
		"to both, with no hint": {func(r registrationRequest) bool { return r.Scope != "" || r.Method != public }, 400, "Bad Request",
			[]registrationRequest{{post, "notes:read"}, {public, "notes:read"}, {post, ""}, {public, ""}}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			f.Issuer.Intercept("/register", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if c.isRefused(readRegistration(r)) {
					servers.ReplyWith(c.status, c.body)(w, r, next)
					return
				}
				next.ServeHTTP(w, r)
			})
			s := f.Start()
			assertConsentAndRefresh(f, s)
			s.Connect("bob")
			assertEqual(t, "registrations", listRegistrations(f), c.expected)
		})
	}
}

func TestRegistrationCoversTheScopesAndWidens(t *testing.T) {
	f := newFleet(t)
	allowOnlyRegisteredScopes(f)
	f.Configure("scopes notes:read\ntool_scopes share notes:share")
	s := f.Start()
	s.Connect("alice")
	s.Connect("bob")
	alice := s.NewAgent("alice")
	f.CompleteConsent("alice", alice.AssertError("write_note", "scope_required").ConnectURL)
	assertEqual(t, "after the step-up", alice.Call("write_note").Text, "written for alice")
	s.Connect("carol")
	assertEqual(t, "registrations", listRegistrations(f), []registrationRequest{
		{"client_secret_post", "notes:read notes:share"}, {"client_secret_post", "notes:read notes:write notes:share"}})
	f.Issuer.InvalidateAccessTokens()
	s.NewAgent("bob").AssertAccount("bob") // with the first client
}

func TestRejectedScopeWideningKeepsTheClient(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	f.Issuer.Intercept("/register", servers.ReplyWith(http.StatusBadRequest, `{"error":"invalid_scope"}`))
	alice := s.NewAgent("alice")
	f.CompleteConsent("alice", alice.AssertError("write_note", "scope_required").ConnectURL)
	assertEqual(t, "after the step-up", alice.Call("write_note").Text, "written for alice")
	s.Connect("bob")
	assertEqual(t, "registrations", countRegistrations(f), 2)
}

func TestRegistrationDropsAScopeThatNoLongerExists(t *testing.T) {
	f := newFleet(t)
	f.Configure("scopes notes:read old")
	s := f.Start()
	s.Connect("alice")
	f.Issuer.Intercept("/register", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(readRegistration(r).Scope, "old") {
			servers.ReplyWith(http.StatusBadRequest, `{"error":"invalid_scope"}`)(w, r, next)
			return
		}
		next.ServeHTTP(w, r)
	})
	f.Configure("scopes notes:read new")
	s.Reload()
	s.Connect("bob")
	assertEqual(t, "the last registration's scope", last(listRegistrations(f)).Scope, "notes:read new")
}

func TestDeniedOfflineAccessRegistersNoFurtherClient(t *testing.T) {
	f := newFleet(t)
	advertiseOfflineAccess(f)
	f.Issuer.Intercept("/register", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if readRegistration(r).Scope != "" {
			servers.ReplyWith(http.StatusForbidden, `{"error":"insufficient_scope"}`)(w, r, next)
			return
		}
		next.ServeHTTP(w, r)
	})
	denyOfflineAccessInCallback(f)
	s := f.Start()
	s.Connect("alice")
	before := countRegistrations(f)
	ageClientRow(f, time.Hour)
	s.Connect("bob")
	assertEqual(t, "further registration requests", countRegistrations(f)-before, 0)
}

func TestLegacyClientWithNoScopesIsReplacedInTheConsent(t *testing.T) {
	f := newFleet(t)
	scopesByClient := allowOnlyRegisteredScopes(f)
	s := f.Start()
	s.NewAgent("alice").AssertError("whoami", "consent_required")
	editClientRow(f, toLegacyClientRow)
	scopesByClient.Clear()
	assertConsentAndRefresh(f, s)
	assertEqual(t, "registrations", countRegistrations(f), 2)
}

func TestExpiringClientSecret(t *testing.T) {
	expireSecrets := func(f *harness.Fleet) {
		f.Issuer.Intercept("/register", setField("client_secret_expires_at", time.Now().Add(10*24*time.Hour).Unix()))
	}
	t.Run("is replaced by a public client", func(t *testing.T) {
		f := newFleet(t)
		expireSecrets(f)
		s := f.Start()
		assertConsentAndRefresh(f, s)
		s.Connect("bob")
		assertEqual(t, "registrations", listRegistrations(f), []registrationRequest{{"client_secret_post", "notes:read"}, {"none", "notes:read"}})
		assertEqual(t, "a secret is sent", last(f.Issuer.Requests("/token")).Form.Has("client_secret"), false)
	})
	t.Run("is replaced early", func(t *testing.T) {
		f := newFleet(t)
		expireSecrets(f)
		advertiseAuthMethods(f, "client_secret_post")
		s := f.Start()
		s.Connect("alice")
		ageClientRow(f, 20*24*time.Hour)
		s.Connect("bob")
		s.Connect("carol")
		assertEqual(t, "registrations", countRegistrations(f), 2)
		f.Issuer.InvalidateAccessTokens()
		s.NewAgent("alice").AssertAccount("alice")
	})
}

func TestRedirectedPostNamesItsSetting(t *testing.T) {
	for setting, path := range map[string]string{"registration_endpoint": "/register", "token_endpoint": "/token"} {
		t.Run(setting, func(t *testing.T) {
			f := newFleet(t)
			f.Configure("issuer %s", f.Issuer.URL)
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField(setting, f.Issuer.URL+"/moved"))
			f.Issuer.Intercept("/moved", servers.ReplyWith(http.StatusMovedPermanently, "", "Location", path))
			s := f.Start()
			page := openConnectLink(f, s, "alice")
			assertEqual(t, "the page", summarizePage(page), "502 misconfigured")
			assertContains(t, "the page", page.Body, f.Issuer.URL+"/moved", f.Issuer.URL+path, "`"+setting+"`")
			assertEqual(t, "redirects followed", len(f.Issuer.Requests(path)), 0)

			// The stored error does not delay the correction.
			settings := "issuer %[1]s\nregistration_endpoint %[1]s/register"
			if setting == "token_endpoint" {
				settings += "\nauthorization_endpoint %[1]s/authorize\ntoken_endpoint %[1]s/token"
			}
			f.Configure(settings, f.Issuer.URL)
			s.Reload()
			assertConsentAndRefresh(f, s)
		})
	}
}
