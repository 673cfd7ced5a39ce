package tests

import (
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func advertiseAuthMethods(f *harness.Fleet, methods ...string) {
	f.Issuer.Intercept(servers.IssuerMetadataPath, setField("token_endpoint_auth_methods_supported", methods))
}

func openConnectLink(f *harness.Fleet, s *harness.Sidecar, user string) servers.Page {
	f.T.Helper()
	return f.Open(servers.NewBrowser(user), s.GetConnection(user, "notes").ConnectURL)
}

func countClientProbes(f *harness.Fleet) int {
	return len(slices.DeleteFunc(f.Issuer.Requests("/token"), func(r servers.Request) bool { return !r.IsClientProbe() }))
}

// editClientRow rewrites the fleet's one registration.
func editClientRow(f *harness.Fleet, edit func(row string) string) {
	f.Vault.EditRow(f.T, f.Vault.ListKeys(f.T, harness.Mount, f.Prefix+"/clients")[0], edit)
}

// toLegacyClientRow removes the fields that release 0.1.0 did not write.
func toLegacyClientRow(row string) string {
	return regexp.MustCompile(`,"(scopes":\[[^\]]*\]|request":\{[^}]*\}|verified":true)`).ReplaceAllString(row, "")
}

// acceptOnlyBasic responds with rejection unless the secret is in the header, regardless of the registered method.
func acceptOnlyBasic(rejection servers.Interceptor) servers.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		id, secret, isBasic := r.BasicAuth()
		if !isBasic || r.PostForm.Has("client_id") {
			rejection(w, r, next)
			return
		}
		r.Header.Del("Authorization")
		r.PostForm.Set("client_id", id)
		r.PostForm.Set("client_secret", secret)
		next.ServeHTTP(w, r)
	}
}

var invalidClient = servers.ReplyWith(http.StatusUnauthorized, `{"error":"invalid_client"}`)

func TestWorkingMethodIsFoundAndStored(t *testing.T) {
	for name, rejection := range map[string]servers.Interceptor{
		"invalid_client":      invalidClient,
		"unauthorized_client": servers.ReplyWith(http.StatusUnauthorized, `{"error":"unauthorized_client"}`),
		"invalid_request":     servers.ReplyWith(http.StatusBadRequest, `{"error":"invalid_request"}`),
		"401 without a body":  servers.ReplyWith(http.StatusUnauthorized, ""),
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			f.Issuer.Intercept("/token", acceptOnlyBasic(rejection))
			first := f.Start()
			assertConsentAndRefresh(f, first)
			assertEqual(t, "exchanges for the first user", countCodeExchanges(f), 2)
			first.Stop()
			f.Start().Connect("bob")
			assertEqual(t, "exchanges after a restart", countCodeExchanges(f), 3)
			assertEqual(t, "registrations", countRegistrations(f), 1)
		})
	}
}

func TestWorkingMethodIsFoundForAConfiguredClient(t *testing.T) {
	addPostClient := func(f *harness.Fleet) {
		f.Issuer.AddClient(servers.Client{ID: "ours", Secret: specialCharacterSecret, Method: "client_secret_post", RedirectURI: f.CallbackURL("notes")})
	}
	t.Run("consent", func(t *testing.T) {
		f := newFleet(t)
		configureClient(f, "")
		addPostClient(f)
		first := f.Start()
		assertConsentAndRefresh(f, first)
		first.Stop()
		before := countCodeExchanges(f)
		f.Start().Connect("bob")
		assertEqual(t, "exchanges after a restart", countCodeExchanges(f)-before, 1)
	})
	t.Run("client_credentials", func(t *testing.T) {
		f := newFleet(t)
		configureClient(f, "grant client_credentials")
		addPostClient(f)
		agent := f.Start().NewAgent("alice")
		agent.AssertAccount("ours")
		before := len(f.Issuer.Requests("/token"))
		f.Issuer.InvalidateAccessTokens()
		agent.AssertAccount("ours")
		assertEqual(t, "requests for the second token", len(f.Issuer.Requests("/token"))-before, 1)
	})
}

func TestConsentRestartsIfTheMethodSearchConsumedItsCode(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept("/token", acceptOnlyBasic(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		servers.EditJSON(func(d servers.Document) { clear(d); d["error"] = "invalid_client" })(w, r, next)
	}))
	s := f.Start()
	s.Connect("alice")
	s.NewAgent("alice").AssertAccount("alice")
	assertEqual(t, "authorization requests", len(f.Issuer.Requests("/authorize")), 2)
	assertEqual(t, "consents started", s.SumMetric("consents_total", `outcome="started"`), 1)
}

func TestClientThatNeverWorksIsMisconfigured(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept("/token", invalidClient)
	s := f.Start()
	for range 3 {
		page := openConnectLink(f, s, "alice")
		assertEqual(t, "the page", summarizePage(page), "502 misconfigured")
		assertContains(t, "the page", page.Body, "client_auth")
		assertNotContains(t, "the page", page.Body, "forgetting")
	}
	assertEqual(t, "registrations", countRegistrations(f), 1)
	assertEqual(t, "declined", s.SumMetric("consents_total", `outcome="declined"`), 0)
}

func TestLegacyClientIsReplacedOnlyIfItCannotWork(t *testing.T) {
	for name, c := range map[string]struct {
		requiresFormID        bool
		expectedRegistrations int
	}{"it works": {false, 1}, "the issuer requires client_id in the form": {true, 2}} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			f.Configure("client_auth basic")
			s := f.Start()
			s.NewAgent("alice").AssertError("whoami", "consent_required")
			editClientRow(f, toLegacyClientRow)
			f.Configure("")
			s.Reload()
			f.Issuer.Intercept("/token", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if c.requiresFormID && !r.PostForm.Has("client_id") {
					next = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { invalidClient(w, r, nil) })
				}
				next.ServeHTTP(w, r)
			})
			assertConsentAndRefresh(f, s)
			s.Connect("bob")
			assertEqual(t, "registrations", countRegistrations(f), c.expectedRegistrations)
			assertEqual(t, "exchanges", countCodeExchanges(f), 2)
			assertEqual(t, "probes", countClientProbes(f), 1)
		})
	}
}

func TestDeletedClientIsDetectedOnConsentRetry(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	f.Issuer.DeleteClients()
	assertEqual(t, "the issuer's own page", summarizePage(openConnectLink(f, s, "bob")), "400")
	s.Connect("bob")
	assertEqual(t, "registrations", countRegistrations(f), 2)

	for range 10 {
		authorizeUntilCallback(f, servers.NewBrowser("carol"), s.GetConnection("carol", "notes").ConnectURL)
	}
	if probeCount := countClientProbes(f); probeCount > 3 {
		t.Errorf("%d probes for 10 unfinished flows", probeCount)
	}
	assertEqual(t, "registrations after unfinished flows", countRegistrations(f), 2)
}

func TestClientDeletedDuringConsentIsReplaced(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	browser := servers.NewBrowser("bob")
	callback := authorizeUntilCallback(f, browser, s.GetConnection("bob", "notes").ConnectURL)
	f.Issuer.DeleteClients()
	assertEqual(t, "the page", summarizePage(f.Open(browser, callback.String())), "200")
	s.NewAgent("bob").AssertAccount("bob")
}

func TestUnauthorizedClientInvalidatesOneGrantOfAConfiguredClient(t *testing.T) {
	f := newFleet(t)
	configureClient(f, "")
	s := f.Start()
	s.Connect("alice")
	s.Connect("bob")
	alice, bob := s.NewAgent("alice"), s.NewAgent("bob")
	f.Issuer.RevokeAccount("alice")
	f.Issuer.InvalidateAccessTokens()
	f.Issuer.Intercept("/token", servers.EditJSON(func(d servers.Document) {
		if d["error"] != nil {
			d["error"], d["error_description"] = "unauthorized_client", "refresh_token is invalid"
		}
	}))
	alice.AssertError("whoami", "consent_required")
	bob.AssertAccount("bob")
}

func TestIssuerErrorIsNeverDeclined(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	for code, expected := range map[string]string{
		"user_cancelled_authorize": "403 declined", "": "503 issuer_unavailable", "server_error": "503 issuer_unavailable",
		"login_required": "503 issuer_unavailable", "invalid_request": "502 misconfigured", "unauthorized_client": "502 misconfigured",
		"unsupported_response_type": "502 misconfigured", "something_else": "502 misconfigured",
	} {
		browser := servers.NewBrowser("alice")
		callback := authorizeUntilCallback(f, browser, s.GetConnection("alice", "notes").ConnectURL)
		callback.RawQuery = strings.Replace(callback.RawQuery, "code=", "error="+code+"&unused=", 1)
		assertEqual(t, "the error "+code, summarizePage(f.Open(browser, callback.String())), expected)
	}
	f.Issuer.Intercept("/token", servers.ReplyWith(http.StatusBadRequest, `{"error":"invalid_grant"}`))
	assertEqual(t, "a rejected code", summarizePage(openConnectLink(f, s, "alice")), "503 issuer_unavailable")
	assertEqual(t, "declined", s.SumMetric("consents_total", `outcome="declined"`), 1)
}

// ageClientRow moves the registration's time into the past.
func ageClientRow(f *harness.Fleet, age time.Duration) {
	editClientRow(f, func(row string) string {
		return regexp.MustCompile(`"registered_at":"[^"]*"`).ReplaceAllString(row, `"registered_at":"`+time.Now().Add(-age).Format(time.RFC3339)+`"`)
	})
}

func TestRejectedClientIsReplacedEvenIfItNeverWorked(t *testing.T) {
	for name, prepareRow := range map[string]func(*harness.Fleet){
		"legacy":            func(f *harness.Fleet) { editClientRow(f, toLegacyClientRow) },
		"over a minute old": func(f *harness.Fleet) { ageClientRow(f, 2*time.Minute) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			s := f.Start()
			browser := servers.NewBrowser("alice")
			callback := authorizeUntilCallback(f, browser, s.GetConnection("alice", "notes").ConnectURL)
			prepareRow(f)
			f.Issuer.DeleteClients()
			assertEqual(t, "the page", summarizePage(f.Open(browser, callback.String())), "200")
			assertEqual(t, "registrations", countRegistrations(f), 2)
		})
	}
}

func TestMethodSearchRecoversFromAWrongMethod(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept("/token", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.PostForm.Has("client_secret") || r.Header.Get("Authorization") != "" {
			invalidClient(w, r, next)
			return
		}
		servers.ReplyWith(http.StatusBadRequest, `{"error":"invalid_grant"}`)(w, r, next)
	})
	s := f.Start()
	assertEqual(t, "while the issuer is wrong", summarizePage(openConnectLink(f, s, "alice")), "503 issuer_unavailable")
	f.Issuer.Intercept("/token", nil)
	assertConsentAndRefresh(f, s)
	assertEqual(t, "registrations", countRegistrations(f), 1)
}

// disallowRefreshGrant responds as an issuer whose client may only redeem codes.
func disallowRefreshGrant(f *harness.Fleet, status int) {
	f.Issuer.Intercept("/token", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.PostForm.Has("refresh_token") {
			servers.ReplyWith(status, `{"error":"unauthorized_client","error_description":"Grant type 'refresh_token' not allowed for the client."}`)(w, r, next)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func TestDisallowedRefreshGrantInvalidatesNothing(t *testing.T) {
	t.Run("no grant of a configured client", func(t *testing.T) {
		f := newFleet(t)
		configureClient(f, "")
		s := f.Start()
		s.Connect("alice")
		alice := s.NewAgent("alice")
		disallowRefreshGrant(f, http.StatusForbidden)
		f.Issuer.InvalidateAccessTokens()
		alice.AssertError("whoami", "misconfigured")
		f.Issuer.Intercept("/token", nil)
		harness.WaitUntil(t, "the grant to work", func() bool { return alice.Call("whoami").Text == "alice" })
	})
	t.Run("no probed client", func(t *testing.T) {
		f := newFleet(t)
		disallowRefreshGrant(f, http.StatusUnauthorized)
		s := f.Start()
		authorizeUntilCallback(f, servers.NewBrowser("alice"), s.GetConnection("alice", "notes").ConnectURL)
		s.Connect("alice")
		assertEqual(t, "probes", countClientProbes(f) > 0, true)
		assertEqual(t, "registrations", countRegistrations(f), 1)
	})
}
