package tests

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func countRefreshes(f *harness.Fleet) int { return len(f.Issuer.TokenRequests("refresh_token")) }

func TestNonconformingTokenResponsesKeepTheGrant(t *testing.T) {
	asForm := func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		servers.EditJSON(func(d servers.Document) {
			form := url.Values{}
			for name, value := range d {
				form.Set(name, fmt.Sprint(value))
			}
			servers.ReplyWith(http.StatusOK, form.Encode(), "Content-Type", "application/x-www-form-urlencoded")(w, r, nil)
		})(httptest.NewRecorder(), r, next)
	}
	for name, interceptor := range map[string]servers.Interceptor{
		"a form":    asForm,
		"no expiry": setField("expires_in", nil),
		"unexpected field types": servers.EditJSON(func(d servers.Document) {
			d["expires_in"], d["token_type"], d["scope"], d["id_token"], d["error"] = "soon", "bearer", servers.Document{}, 7, nil
		}),
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			f.Issuer.Intercept("/token", interceptor)
			s := f.Start()
			assertConsentAndRefresh(f, s)
			f.Issuer.InvalidateAccessTokens()
			s.NewAgent("alice").AssertAccount("alice")
			assertEqual(t, "refreshes", countRefreshes(f), 2)
			assertEqual(t, "scopes", s.GetConnection("alice", "notes").Scopes, []string{servers.ReadScope})
		})
	}
}

func TestOmittedFieldsPersistAcrossRefreshButNotConsent(t *testing.T) {
	f := newFleet(t)
	f.Configure("scopes a:read b:read c:read")
	f.Issuer.SetOptions(servers.IssuerOptions{NoRotation: true})
	f.Issuer.Intercept("/token", setField("scope", "a:read,b:read"))
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")
	f.Issuer.Intercept("/token", setField("scope", nil))
	for range 2 {
		f.Issuer.InvalidateAccessTokens()
		alice.AssertAccount("alice")
	}
	assertEqual(t, "scopes", s.GetConnection("alice", "notes").Scopes, []string{"a:read", "b:read"})

	// The next consent returns no refresh token. The access token works until it is rejected or expires.
	f.Issuer.SetOptions(servers.IssuerOptions{NoRefreshTokens: true})
	s.Connect("alice")
	alice.AssertAccount("alice")
	status := s.GetConnection("alice", "notes")
	assertEqual(t, "status", fmt.Sprint(status.State, status.Scopes, status.EndsAt != ""), "connected[a:read b:read c:read] true")
	f.Issuer.InvalidateAccessTokens()
	alice.AssertError("whoami", "consent_required")
	assertEqual(t, "refreshes", countRefreshes(f), 2)
	assertEqual(t, "state", s.GetConnection("alice", "notes").State, "needs_consent")
}

func TestGrantWithNoRefreshTokenExpires(t *testing.T) {
	f := newFleet(t)
	f.Issuer.SetOptions(servers.IssuerOptions{NoRefreshTokens: true})
	f.Issuer.Intercept("/token", setField("expires_in", "1"))
	s := f.Start()
	s.Connect("alice")
	harness.WaitUntil(t, "the grant to end", func() bool { return s.GetConnection("alice", "notes").State == "needs_consent" })
	assertEqual(t, "a call", s.Post("alice", harness.FormatToolCall("whoami")).Reason(), "consent_required")
}

func TestOnlyTerminalIssuerErrorsInvalidateAGrant(t *testing.T) {
	echo := func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		servers.WriteJSON(w, http.StatusBadRequest, servers.Document{"error": "invalid_request", "error_description": r.Form.Encode()})
	}
	for name, c := range map[string]struct {
		reply    servers.Interceptor
		expected string
	}{
		"GitHub's 200":               {servers.ReplyWith(200, `{"error":"bad_refresh_token"}`), "consent_required"},
		"Slack's 200":                {servers.ReplyWith(200, `{"ok":false,"error":"invalid_refresh_token"}`), "consent_required"},
		"invalid_grant as 401":       {servers.ReplyWith(401, `{"error":"invalid_grant"}`), "consent_required"},
		"Entra's throttling":         {servers.ReplyWith(400, `{"error":"invalid_grant","error_description":"AADSTS50196: a loop"}`), "issuer_unavailable"},
		"a firewall":                 {servers.ReplyWith(403, "<html>blocked</html>"), "issuer_unavailable"},
		"429":                        {servers.ReplyWith(429, "", "Retry-After", "1"), "issuer_unavailable"},
		"502":                        {servers.ReplyWith(502, ""), "issuer_unavailable"},
		"a redirect":                 {servers.ReplyWith(307, "", "Location", "/elsewhere"), "misconfigured"},
		"an echo of the request":     {echo, "issuer_unavailable"},
		"Atlassian's 403":            {servers.ReplyWith(403, `{"error":"unauthorized_client"}`), "consent_required"},
		"unauthorized_client as 400": {servers.ReplyWith(400, `{"error":"unauthorized_client"}`), "consent_required"},
		"invalid_target":             {servers.ReplyWith(400, `{"error":"invalid_target"}`), "misconfigured"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			s := f.Start()
			s.Connect("alice")
			alice := s.NewAgent("alice")
			f.Issuer.Intercept("/token", c.reply)
			f.Issuer.InvalidateAccessTokens()
			alice.AssertError("whoami", c.expected)
			s.WaitForOutput(t, `"step":"refresh"`)
			assertEqual(t, "redirects followed", len(f.Issuer.Requests("/elsewhere")), 0)
			assertContains(t, "the row, which is never erased", f.Vault.DumpRows(t, harness.Mount, f.Prefix+"/grants"), servers.SecretPrefix+"refresh")

			f.Issuer.Intercept("/token", nil)
			if c.expected == "consent_required" {
				s.Connect("alice")
			}
			harness.WaitUntil(t, "the grant to work", func() bool { return alice.Call("whoami").Text == "alice" })
			assertEqual(t, "registrations", countRegistrations(f), 1)
		})
	}
}

func TestRotatedTokenSurvivesAnInvalidAccessToken(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")
	f.Issuer.Intercept("/token", setField("access_token", "two\nlines"))
	f.Issuer.InvalidateAccessTokens()
	alice.AssertError("whoami", "misconfigured", "cannot go in a header")
	f.Issuer.Intercept("/token", nil)
	harness.WaitUntil(t, "the grant to work", func() bool { return alice.Call("whoami").Text == "alice" })
}

func TestLongTokenIsForwardedIntact(t *testing.T) {
	f := newFleet(t)
	token := servers.SecretPrefix + strings.Repeat("t", 8<<10)
	f.Issuer.Intercept("/token", setField("access_token", token))
	s := f.Start()
	s.Connect("alice")
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}"))
	f.Start().Post("alice", formatRequest("ping"))
	assertEqual(t, "the token is forwarded intact", last(f.Notes.Requests(servers.MCPPath)).Header.Get("Authorization") == "Bearer "+token, true)
}

func TestLateUnauthorizedUsesTheNewerToken(t *testing.T) {
	f := newFleet(t)
	f.Issuer.SetOptions(servers.IssuerOptions{RevokeAccessOnRefresh: true})
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")
	arrived := make(chan struct{})
	released, release := context.WithCancel(t.Context()) // also cancelled if the test fails
	defer release()
	var first sync.Once
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		isFirst := false
		first.Do(func() { isFirst = true })
		if isFirst {
			close(arrived)
			<-released.Done()
		}
		next.ServeHTTP(w, r)
	})
	slowResult := make(chan servers.Result)
	go func() {
		result, _ := alice.Agent.Call(t.Context(), "whoami")
		slowResult <- result
	}()
	harness.Receive(t, arrived, "the slow call")
	f.Issuer.InvalidateAccessTokens()
	alice.AssertAccount("alice")
	release()
	assertEqual(t, "the slow call", harness.Receive(t, slowResult, "its result").Text, "alice")
	assertEqual(t, "refreshes", countRefreshes(f), 1)
}

func TestUnauthorizedForASessionKeepsTheGrant(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	old := s.NewAgent("alice")
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if id := r.Header.Get("Mcp-Session-Id"); id != "" && strings.HasPrefix(old.ID(), id) {
			http.Error(w, "unknown session", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
	for range 3 {
		old.AssertError("whoami", "token_rejected")
		s.NewAgent("alice").AssertAccount("alice")
	}
	assertEqual(t, "refreshes", countRefreshes(f), 1)
}

func TestOAuthRequestParameters(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Resource: strings.Replace(f.Notes.URL, "http", "HTTP", 1) + "/"})
	s := f.Start()
	assertConsentAndRefresh(f, s)
	listOAuthForms := func() []url.Values {
		return []url.Values{last(f.Issuer.Requests("/authorize")).Form, last(f.Issuer.TokenRequests("authorization_code")).Form, last(f.Issuer.TokenRequests("refresh_token")).Form}
	}
	for _, form := range listOAuthForms() {
		assertEqual(t, "the metadata's own string", form.Get("resource"), f.Notes.Metadata()["resource"].(string))
	}
	assertEqual(t, "scope on refresh", listOAuthForms()[2].Has("scope"), false)

	f.Configure("omit_resource\nscope_on_refresh\nauthorize_param access_type offline\nauthorize_param audience api\ntoken_param audience api")
	s.Reload()
	s.Disconnect("alice")
	assertConsentAndRefresh(f, s)
	for _, form := range listOAuthForms() {
		assertEqual(t, "resource and audience", fmt.Sprint(form["resource"], form["audience"]), "[] [api]")
	}
	assertEqual(t, "access_type", listOAuthForms()[0].Get("access_type"), "offline")
	assertEqual(t, "scope on refresh", listOAuthForms()[2].Get("scope"), servers.ReadScope)
}

func TestRejectedResourceIsNotOmittedAutomatically(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept("/token", servers.ReplyWith(http.StatusBadRequest, `{"error":"invalid_target"}`))
	page := f.Open(servers.NewBrowser("alice"), f.Start().GetConnection("alice", "notes").ConnectURL)
	assertEqual(t, "the page", summarizePage(page), "502 misconfigured")
	assertContains(t, "the page", page.Body, "invalid_target", f.Notes.Endpoint(), "omit_resource")
	assertEqual(t, "token requests", len(f.Issuer.Requests("/token")), 1)
}

func TestRequestedScopes(t *testing.T) {
	for name, c := range map[string]struct {
		settings, challenge string
		resource, issuer    []string
		expected            string
	}{
		"configured":            {"scopes mine", "theirs", []string{"listed"}, nil, "mine"},
		"the challenge's":       {"", "theirs", []string{"listed"}, nil, "theirs"},
		"the resource's":        {"", "", []string{"a", "b", "offline_access"}, []string{"wide"}, "a b"},
		"none":                  {"", "", nil, []string{"wide"}, ""},
		"capped":                {"max_scopes a", "", []string{"a", "admin"}, []string{"offline_access"}, "a"},
		"offline_access alone":  {"", "", nil, []string{"offline_access"}, ""},
		"offline_access listed": {"", "", []string{"a"}, []string{"wide", "offline_access"}, "a offline_access"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			f.Configure("%s", c.settings)
			setChallenges(f, fmt.Sprintf("Bearer scope=%q", c.challenge))
			f.Notes.Intercept(servers.ResourceMetadataPath, setField("scopes_supported", c.resource))
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("scopes_supported", c.issuer))
			s := f.Start()
			f.CompleteConsent("alice", s.NewAgent("alice").Call("connect_notes").ConnectURL)
			s.Connect("bob")
			for _, r := range f.Issuer.Requests("/authorize") {
				assertEqual(t, "scope", fmt.Sprint(r.Form["scope"]), "["+c.expected+"]")
			}
			if name == "capped" {
				s.NewAgent("alice").AssertError("write_note", "misconfigured", servers.WriteScope, "`max_scopes`")
			}
		})
	}
}
