package tests

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestIssuerWithAPathAndMetadataAtItsRoot(t *testing.T) {
	f := newFleet(t)
	issuer := f.Issuer.URL + "/tenant"
	f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", []string{issuer}))
	s := f.Start()
	assertContains(t, "the message", s.Post("alice", harness.FormatToolCall("whoami")).Body, "misconfigured", issuer, "`metadata_issuer`")
	assertEqual(t, "the last URL tried", listPaths(f.Issuer.Requests("/"))[3], servers.IssuerMetadataPath)
	f.Configure("metadata_issuer %s", f.Issuer.URL)
	s.Reload()
	assertConsentAndRefresh(f, s)
}

func TestMostSpecificIssuerDocumentWinsAndIsKept(t *testing.T) {
	f := newFleet(t)
	wrongIssuer := f.NewIssuer()
	publish := func(path string, issuer *servers.Issuer) {
		metadata := issuer.Metadata()
		metadata["issuer"] = f.Notes.URL + path
		f.Notes.Intercept(servers.IssuerMetadataPath+path, serveDocument(metadata))
	}
	f.Notes.Intercept(servers.ResourceMetadataPath, notFound)
	publish("", wrongIssuer)
	publish(servers.MCPPath, f.Issuer)
	setCallbackIssuer(f, f.Notes.Endpoint())
	s := f.Start()
	assertConsentAndRefresh(f, s)

	f.Notes.Intercept(servers.IssuerMetadataPath+servers.MCPPath, notFound)
	f.Notes.SetOptions(servers.MCPOptions{RejectedAccounts: []string{"alice"}})
	s.Post("alice", formatRequest("ping")) // triggers rediscovery
	f.Notes.SetOptions(servers.MCPOptions{})
	s.NewAgent("alice").AssertAccount("alice")
	assertEqual(t, "requests to the root's issuer", len(wrongIssuer.Requests("/")), 0)
}

func TestUnadvertisedIssIsPinnedByMetadataIssuer(t *testing.T) {
	const name = "https://login.example"
	f := newFleet(t)
	f.Issuer.Intercept(servers.IssuerMetadataPath, setField("authorization_response_iss_parameter_supported", nil))
	setCallbackIssuer(f, name)
	s := f.Start()
	page := openConnectLink(f, s, "alice")
	assertEqual(t, "the page", summarizePage(page), "400 wrong_issuer")
	assertContains(t, "the page", page.Body, name, f.Issuer.URL, "`metadata_issuer`")

	f.Configure("metadata_issuer %s", name)
	s.Reload()
	assertConsentAndRefresh(f, s)
	setCallbackIssuer(f, "https://evil.example")
	assertEqual(t, "another name", summarizePage(openConnectLink(f, s, "bob")), "400 wrong_issuer")
}

// requirePushedRequests makes the issuer reject authorization requests that were not pushed. If
// advertised is true, its metadata says so.
func requirePushedRequests(f *harness.Fleet, advertised bool) {
	var pushed sync.Map
	f.Issuer.Intercept(servers.IssuerMetadataPath, servers.EditJSON(func(d servers.Document) {
		d["pushed_authorization_request_endpoint"], d["require_pushed_authorization_requests"] = f.Issuer.URL+"/push", advertised
	}))
	f.Issuer.Intercept("/push", func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		if !r.PostForm.Has("client_secret") {
			invalidClient(w, r, nil)
			return
		}
		uri := "urn:request:" + r.PostForm.Get("code_challenge")
		pushed.Store(uri, r.PostForm)
		servers.WriteJSON(w, http.StatusCreated, servers.Document{"request_uri": uri, "expires_in": 60})
	})
	f.Issuer.Intercept("/authorize", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		params, found := pushed.LoadAndDelete(r.FormValue("request_uri"))
		if !found {
			redirectWithError(w, r, f, "invalid_request")
			return
		}
		r.URL.RawQuery = params.(url.Values).Encode()
		next.ServeHTTP(w, r)
	})
}

func TestPushedAuthorizationRequests(t *testing.T) {
	for advertised, expectedRequests := range map[bool]int{true: 1, false: 2} {
		t.Run(fmt.Sprint("advertised=", advertised), func(t *testing.T) {
			f := newFleet(t)
			requirePushedRequests(f, advertised)
			assertConsentAndRefresh(f, f.Start())
			requests := f.Issuer.Requests("/authorize")
			assertEqual(t, "authorization requests", len(requests), expectedRequests)
			assertEqual(t, "parameters that the browser carries", len(last(requests).Form), 2)
		})
	}
}

func TestCheckFailsWhereNoUserCouldConnect(t *testing.T) {
	serveLegacyStream := func(postStatus int) func(*harness.Fleet) {
		return func(f *harness.Fleet) {
			f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
				if r.Method == http.MethodPost {
					w.WriteHeader(postStatus)
					return
				}
				servers.ReplyWith(http.StatusOK, "event: endpoint\ndata: /messages\n\n", "Content-Type", "text/event-stream")(w, r, nil)
			})
		}
	}
	serveWithoutMetadata := func(status int) func(*harness.Fleet) {
		return func(f *harness.Fleet) {
			f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(status, ""))
			f.Notes.Intercept(servers.ResourceMetadataPath, notFound)
		}
	}
	for name, c := range map[string]struct {
		setUp    func(*harness.Fleet)
		expected []string
	}{
		"HTTP+SSE with 405": {serveLegacyStream(http.StatusMethodNotAllowed), []string{"HTTP+SSE", "bridge"}},
		"HTTP+SSE with 404": {serveLegacyStream(http.StatusNotFound), []string{"HTTP+SSE", "bridge"}},
		"HTTP+SSE with 400": {serveLegacyStream(http.StatusBadRequest), []string{"HTTP+SSE", "bridge"}},
		"a wrong URL":       {serveWithoutMetadata(http.StatusNotFound), []string{"404", "URL"}},
		"a bare 403":        {serveWithoutMetadata(http.StatusForbidden), []string{"403", "`header`", "`require_consent`"}},
		"PAR with no endpoint": {func(f *harness.Fleet) {
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("require_pushed_authorization_requests", true))
		}, []string{"pushed_authorization_request_endpoint"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			c.setUp(f)
			assertCommandFails(t, runCommand(t, f.NewSidecar(), "check", f.Notes.Endpoint()), c.expected...)
		})
	}
}

func TestRequireConsentForwardsNothing(t *testing.T) {
	for name, setUp := range map[string]func(*harness.Fleet){
		"an anonymous tier": func(f *harness.Fleet) { f.Notes.SetOptions(servers.MCPOptions{PublicMethods: []string{"*"}}) },
		"a bare 403": func(f *harness.Fleet) {
			f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if r.Header.Get("Authorization") == "" {
					w.WriteHeader(http.StatusForbidden)
					return
				}
				next.ServeHTTP(w, r)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			setUp(f)
			assertContains(t, "check", mustRunCommand(t, f.NewSidecar(), "check", "notes").stdout, "WARNING", "`require_consent`")
			f.Configure("require_consent")
			s := f.Start()
			assertConsentAndRefresh(f, s)
			s.Disconnect("alice")
			s.NewAgent("alice").AssertError("whoami", "consent_required")
			forwarded := slices.DeleteFunc(f.Notes.Requests(servers.MCPPath), func(r servers.Request) bool {
				isProbe := r.Header.Get("User-Agent") == "mcp-sidecar"
				return r.Header.Get("Authorization") != "" || isProbe
			})
			assertEqual(t, "requests forwarded with no token", forwarded, nil)
		})
	}
}

func TestChangedQueryIsReported(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	upstream := "upstream notes " + f.Notes.Endpoint() + "?key=" + servers.SecretPrefix
	f.Upstreams = upstream
	s.Reload()
	assertContains(t, "the message", s.Post("alice", harness.FormatToolCall("whoami")).Body, "misconfigured", "queries", "differ", "`resource`")
	f.Upstreams = upstream + " {\nresource " + f.Notes.Endpoint() + "\n}"
	s.Reload()
	s.NewAgent("alice").AssertAccount("alice")
}

func TestStatusShowsThatTheServerRejectsTheTokens(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	alice := s.NewAgent("alice")
	reject := func() {
		f.Notes.SetOptions(servers.MCPOptions{RejectedAccounts: []string{"alice"}})
		alice.AssertError("whoami", "token_rejected")
		f.Notes.SetOptions(servers.MCPOptions{})
	}
	reject()
	assertEqual(t, "the error on another replica", f.Start().GetConnection("alice", "notes").Error.Reason, "token_rejected")
	assertContains(t, "the page", f.Open(servers.NewBrowser("alice"), f.PublicURL+"/").Body, "Not accepted", `aria-label="Reconnect notes" class="primary"`)

	alice.AssertAccount("alice")
	harness.WaitUntil(t, "the error to clear", func() bool { return s.GetConnection("alice", "notes").Error.Reason == "" })
	reject() // within the cool-down
	assertEqual(t, "the error", s.GetConnection("alice", "notes").Error.Reason, "token_rejected")
	assertEqual(t, "refreshes", countRefreshes(f), 1)
	s.Connect("alice")
	assertEqual(t, "the error after reconnecting", s.GetConnection("alice", "notes").Error.Reason, "")
}
