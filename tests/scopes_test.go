package tests

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func advertiseOfflineAccess(f *harness.Fleet) {
	f.Issuer.Intercept(servers.IssuerMetadataPath, setField("scopes_supported", []string{"offline_access"}))
}

func listRequestedScopes(f *harness.Fleet) (all []string) {
	for _, r := range f.Issuer.Requests("/authorize") {
		all = append(all, r.Form.Get("scope"))
	}
	return all
}

func denyOfflineAccessInCallback(f *harness.Fleet) {
	f.Issuer.Intercept("/authorize", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(r.FormValue("scope"), "offline_access") {
			redirectWithError(w, r, f, "invalid_scope")
			return
		}
		next.ServeHTTP(w, r)
	})
}

func TestDeniedOfflineAccessIsOmitted(t *testing.T) {
	for name, deny := range map[string]func(*harness.Fleet){
		"in the callback": denyOfflineAccessInCallback,
		"at the code exchange": func(f *harness.Fleet) {
			f.Issuer.Intercept("/token", servers.EditJSON(func(d servers.Document) {
				if strings.Contains(fmt.Sprint(d["scope"]), "offline_access") {
					clear(d)
					d["error"], d["error_description"] = "not_allowed", "Offline tokens not allowed for the user or client"
				}
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			advertiseOfflineAccess(f)
			deny(f)
			s := f.Start()
			assertConsentAndRefresh(f, s)
			assertEqual(t, "scopes requested", strings.Join(listRequestedScopes(f), ", "), "notes:read offline_access, notes:read")
			assertEqual(t, "consents counted", s.SumMetric("consents_total"), 2) // started, and success
		})
	}
}

func TestConsentRestartsAreBounded(t *testing.T) {
	f := newFleet(t)
	advertiseOfflineAccess(f)
	f.Issuer.Intercept("/authorize", func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		redirectWithError(w, r, f, "invalid_scope")
	})
	assertEqual(t, "the page", summarizePage(openConnectLink(f, f.Start(), "alice")), "502 misconfigured")
	assertEqual(t, "authorization requests", len(listRequestedScopes(f)), 2)
}

func TestOfflineAccessIsNotDroppedSilently(t *testing.T) {
	f := newFleet(t)
	advertiseOfflineAccess(f)
	f.Configure("scope_on_refresh")
	f.Issuer.Intercept("/token", setField("scope", servers.ReadScope))
	s := f.Start()
	assertConsentAndRefresh(f, s)
	assertEqual(t, "scope on refresh", last(f.Issuer.Requests("/token")).Form.Get("scope"), "notes:read offline_access")
	assertNotContains(t, "check", mustRunCommand(t, s, "check", "notes").stdout, "WARNING")

	f.Configure("max_scopes notes:read")
	s.Reload()
	assertContains(t, "check", mustRunCommand(t, s, "check", "notes").stdout, "WARNING", "offline_access", "`max_scopes`")
}

// omitChallengeScope removes the scope parameter from the server's 403.
func omitChallengeScope(f *harness.Fleet) {
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		next.ServeHTTP(scopelessChallengeWriter{w}, r)
	})
}

type scopelessChallengeWriter struct{ http.ResponseWriter }

func (w scopelessChallengeWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w scopelessChallengeWriter) WriteHeader(status int) {
	if status == http.StatusForbidden {
		w.Header().Set("WWW-Authenticate", `Bearer error="insufficient_scope"`)
	}
	w.ResponseWriter.WriteHeader(status)
}

func TestInsufficientScopeThatNamesNoScope(t *testing.T) {
	listBothScopes := func(f *harness.Fleet) {
		f.Notes.Intercept(servers.ResourceMetadataPath, setField("scopes_supported", []string{servers.ReadScope, servers.WriteScope}))
	}
	for name, c := range map[string]struct {
		settings      string
		beforeConsent func(*harness.Fleet)
		afterConsent  func(*harness.Fleet)
	}{
		"scopes_supported":       {"scopes notes:read", listBothScopes, func(*harness.Fleet) {}},
		"newer scopes_supported": {"", func(*harness.Fleet) {}, listBothScopes},
		"tool_scopes":            {"tool_scopes write_note notes:write", func(*harness.Fleet) {}, func(*harness.Fleet) {}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			f.Configure("%s", c.settings)
			omitChallengeScope(f)
			c.beforeConsent(f)
			s := f.Start()
			s.Connect("alice")
			c.afterConsent(f)
			alice := s.NewAgent("alice")
			f.CompleteConsent("alice", alice.AssertError("write_note", "scope_required").ConnectURL)
			assertEqual(t, "after the step-up", alice.Call("write_note").Text, "written for alice")
		})
	}
}

func TestNoLinkIsOfferedWithoutNewScopes(t *testing.T) {
	for _, challenge := range []string{`Bearer error="insufficient_scope"`, `Bearer error="insufficient_scope", scope="notes:read"`} {
		t.Run(challenge, func(t *testing.T) {
			f := newFleet(t)
			s := f.Start()
			s.Connect("alice")
			alice := s.NewAgent("alice")
			f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusForbidden, "", "WWW-Authenticate", challenge))
			assertEqual(t, "the link", alice.AssertError("whoami", "scope_required", "would not help").ConnectURL, "")
		})
	}
}

func TestEmptyScopeMeansNoneWasGranted(t *testing.T) {
	f := newFleet(t)
	f.Issuer.SetOptions(servers.IssuerOptions{DeclinedScopes: []string{servers.ReadScope}})
	s := f.Start()
	s.Connect("alice")
	status := s.GetConnection("alice", "notes")
	assertEqual(t, "granted and missing scopes", fmt.Sprint(status.Scopes, status.MissingScopes), "[] [notes:read]")
}
