package tests

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// addLoadBalancer sets new cookies on each request that has no session, and responds 404
// to a session's request without them. A request's X-Set-Cookie becomes a Set-Cookie.
func addLoadBalancer(f *harness.Fleet) {
	var backendCount atomic.Int32
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		w.Header()["Set-Cookie"] = r.Header["X-Set-Cookie"]
		switch {
		case r.Header.Get("Mcp-Method") == "server/discover": // opens no session
		case r.Header.Get("Mcp-Session-Id") == "" && r.Header.Get("Authorization") != "":
			w.Header().Add("Set-Cookie", fmt.Sprintf("backend=%s%d; Path=/; HttpOnly; Secure", gatewaySecret, backendCount.Add(1)))
			w.Header().Add("Set-Cookie", `zone="a"; Max-Age=3600`)
		case r.Header.Get("Mcp-Session-Id") != "" && len(r.CookiesNamed("backend")) != 1:
			http.NotFound(w, r)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// getSentCookies makes a call in alice's session, and returns the Cookie header that the server received.
func getSentCookies(f *harness.Fleet, s *harness.Sidecar, session string, header ...string) string {
	f.T.Helper()
	reply := s.Post("alice", formatRequest("ping"), append(header, "Mcp-Session-Id", session)...)
	if reply.Status != http.StatusOK || reply.Reason() != "" || reply.Header["Set-Cookie"] != nil {
		f.T.Errorf("the reply to ping is %+v", reply)
	}
	return strings.ReplaceAll(strings.Join(last(f.Notes.Requests(servers.MCPPath)).Header["Cookie"], "|"), gatewaySecret, "")
}

func TestSessionCookiesReturnFromAnyReplica(t *testing.T) {
	f := newFleet(t)
	f.Upstreams += "upstream other " + f.NewMCP(f.Issuer).Endpoint()
	a, b := f.Start(), f.Start()
	a.Connect("alice")
	a.Connect("bob")
	withoutCookies := a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}", "Set-Cookie", "late=1"))
	assertEqual(t, "a session without cookies", getSentCookies(f, a, withoutCookies), "")
	assertEqual(t, "its later cookie", getSentCookies(f, a, withoutCookies), "late=1")

	addLoadBalancer(f)
	first := a.Post("alice", initializeRequest, "X-Set-Cookie", "path=1; Path=/m", "X-Set-Cookie", "domain=1; Domain=other.test").Header.Get("Mcp-Session-Id")
	second := a.Post("alice", initializeRequest, "X-Set-Cookie", "large="+strings.Repeat("x", 4080)).Header.Get("Mcp-Session-Id")
	assertEqual(t, "the first session", getSentCookies(f, b, first, "Cookie", "backend=forged"), `backend=1; zone="a"`)
	assertEqual(t, "the second session", getSentCookies(f, b, second), `backend=2; zone="a"`)

	id, ciphertext, _ := strings.CutLast(first, ".")
	assertNotContains(t, "the decoded session id", string(harness.Must(base64.RawURLEncoding.DecodeString(ciphertext))(t)), "backend")
	secondID, _, _ := strings.CutLast(second, ".")
	assertEqual(t, "another user", summarizeReply(b.Post("bob", formatRequest("ping"), "Mcp-Session-Id", first)), "403 wrong_session")
	assertEqual(t, "another upstream", summarizeReply(b.Do(http.MethodPost, b.URL("/other"), formatRequest("ping"), "X-End-User", "alice", "Mcp-Session-Id", first)), "403 wrong_session")
	assertEqual(t, "another session", summarizeReply(b.Post("alice", formatRequest("ping"), "Mcp-Session-Id", secondID+"."+ciphertext)), "403 wrong_session")
	assertEqual(t, "a truncated id", summarizeReply(b.Post("alice", formatRequest("ping"), "Mcp-Session-Id", id+"."+ciphertext[:24])), "403 wrong_session")

	getSentCookies(f, a, first, "X-Set-Cookie", "backend=moved", "X-Set-Cookie", "zone=; Max-Age=0")
	assertEqual(t, "after a change", getSentCookies(f, a, first), "backend=moved")
	assertEqual(t, "the unchanged session", getSentCookies(f, a, second), `backend=2; zone="a"`)
	b.NewAgent("bob").AssertAccount("bob")
}

func TestBridgedSessionSendsItsCookiesWithAConfiguredOne(t *testing.T) {
	f := newFleet(t)
	f.Configure(`header Cookie "gateway=1; zone=configured"`)
	addLoadBalancer(f)
	a, b := f.Start(), f.Start()
	session := a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	a.Connect("alice")
	assertEqual(t, "one replica", getSentCookies(f, a, session, "X-Set-Cookie", "late=1"), "gateway=1; zone=configured; backend=1; late=1")
	assertEqual(t, "another replica", getSentCookies(f, b, session), "gateway=1; zone=configured; backend=2")
}

// addLoginCookie makes the server exchange a bearer token for a cookie, which then replaces the token.
func addLoginCookie(f *harness.Fleet) {
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		login, err := r.Cookie("login")
		token, hasToken := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
		if err == nil {
			r.Header.Set("Authorization", "Bearer "+login.Value)
		} else if hasToken {
			w.Header().Add("Set-Cookie", "login="+token)
		}
		next.ServeHTTP(w, r)
	})
}

func TestLoginCookieEndsWithItsConsent(t *testing.T) {
	for _, kind := range []string{"in the session id", "in memory", "bridged"} {
		for _, disconnects := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s, disconnects=%t", kind, disconnects), func(t *testing.T) {
				f := newFleet(t)
				f.Issuer.Intercept("/revoke", servers.ReplyWith(http.StatusOK, "")) // the cookie stays valid at the server
				s := f.Start()
				if kind != "bridged" {
					s.Connect("alice")
				}
				if kind == "in the session id" {
					addLoginCookie(f)
				}
				session := s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
				if kind == "bridged" {
					s.Connect("alice")
				}
				addLoginCookie(f)
				getSentCookies(f, s, session)
				oldCookie := getSentCookies(f, s, session)
				assertEqual(t, "whether the login cookie is sent", oldCookie != "", true)
				oldRequestCount := len(f.Notes.Requests(servers.MCPPath))

				if disconnects {
					s.Disconnect("alice")
					reply := s.Post("alice", harness.FormatToolCall("whoami"), "Mcp-Session-Id", session)
					assertEqual(t, "the reply after the disconnect", summarizeReply(reply), "200 consent_required")
				}
				s.Connect("alice")
				getSentCookies(f, s, session)
				assertEqual(t, "whether the new consent gets a cookie", getSentCookies(f, s, session) != "", true)
				for _, r := range f.Notes.Requests(servers.MCPPath)[oldRequestCount:] {
					assertEqual(t, "whether "+r.RPCName()+" has the old cookie", r.Header.Get("Cookie") == oldCookie, false)
				}
			})
		}
	}
}

func TestBridgeWithCookiesReopensAfterAnotherConsent(t *testing.T) {
	f := newFleet(t)
	addLoadBalancer(f)
	s := f.Start()
	session := s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	s.Connect("alice")
	assertEqual(t, "the first consent", getSentCookies(f, s, session), `backend=1; zone="a"`)
	f.Issuer.InvalidateAccessTokens()
	assertEqual(t, "after a refresh", getSentCookies(f, s, session), `backend=1; zone="a"`)
	s.Connect("alice")
	assertEqual(t, "the second consent", getSentCookies(f, s, session), `backend=2; zone="a"`)

	s.Connect("alice")
	stream := harness.Must(s.Send(t.Context(), http.MethodGet, s.URL("/notes"), "", "X-End-User", "alice", "Mcp-Session-Id", session))(t)
	defer stream.Body.Close()
	harness.WaitUntil(t, "the stream reopens the bridge", func() bool {
		r := last(f.Notes.Requests(servers.MCPPath))
		return r.Method == http.MethodGet && strings.Contains(r.Header.Get("Cookie"), gatewaySecret+"3")
	})
}

func TestReplicaWithAStaleConsentSendsTheCookiesOfTheNewOne(t *testing.T) {
	f := newFleet(t)
	addLoadBalancer(f)
	a, b := f.Start(), f.Start()
	a.Connect("alice")
	for _, s := range []*harness.Sidecar{a, b} {
		s.GetConnection("alice", "notes")
	}
	oldSession := a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	a.Connect("alice") // either replica may get the callback
	a.GetConnection("alice", "notes")
	session := a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	assertEqual(t, "the cookies from the other replica", getSentCookies(f, b, session), `backend=2; zone="a"`)

	readCount := b.SumMetric("vault_request_duration_seconds_count")
	for range 20 {
		assertEqual(t, "the reply in the old session", summarizeReply(b.Post("alice", formatRequest("ping"), "Mcp-Session-Id", oldSession)), "404")
	}
	readCount = b.SumMetric("vault_request_duration_seconds_count") - readCount
	if readCount > 10 {
		t.Errorf("20 calls in the old session made %v store requests, expected at most 10", readCount)
	}
}

func TestAnonymousCookieIsSentUnderAnyConsent(t *testing.T) {
	f := newFleet(t)
	a, b := f.Start(), f.Start()
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}", "Mcp-Session-Id", "s", "Set-Cookie", "backend=1"))
	session := a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Header.Get("Mcp-Session-Id") == "" {
			next.ServeHTTP(w, r)
			return
		}
		w.Header()["Set-Cookie"] = r.Header["X-Set-Cookie"]
	})
	getSentCookies(f, a, session, "X-Set-Cookie", "late=1")
	a.Connect("alice")
	assertEqual(t, "another replica", getSentCookies(f, b, session), "backend=1")
	getSentCookies(f, a, session, "X-Set-Cookie", "login=1", "X-Set-Cookie", "backend=2")
	assertEqual(t, "the first consent", getSentCookies(f, a, session), "late=1; login=1; backend=2")
	a.Connect("alice")
	assertEqual(t, "the second consent", getSentCookies(f, a, session), "backend=1; late=1")
}

func TestSharedKeyCookieIsSentByEveryReplica(t *testing.T) {
	f := newFleet(t)
	f.Configure("grant shared_key %s", harness.WriteFile(t, "key", "key"))
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}", "Mcp-Session-Id", "s", "Set-Cookie", "backend=1"))
	session := f.Start().Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	assertEqual(t, "the cookies", getSentCookies(f, f.Start(), session), "backend=1")
}

func TestCookiesAreNotSentToAnotherOrigin(t *testing.T) {
	f := newFleet(t)
	other := f.NewMCP(f.Issuer)
	other.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}"))
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}", "Mcp-Session-Id", "s", "Set-Cookie", "backend=1"))
	s := f.Start()
	session := s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	assertEqual(t, "the cookies at the first origin", getSentCookies(f, s, session), "backend=1")

	f.Upstreams = "upstream notes " + other.Endpoint()
	s.Reload()
	for name, replica := range map[string]*harness.Sidecar{"reloaded": s, "new": f.Start()} {
		assertEqual(t, "the reply of the "+name+" replica", summarizeReply(replica.Post("alice", formatRequest("ping"), "Mcp-Session-Id", session)), "200")
		assertEqual(t, "the cookies from the "+name+" replica", last(other.Requests(servers.MCPPath)).Header.Get("Cookie"), "")
	}
}

func TestSetCookieIsParsedAsByABrowser(t *testing.T) {
	f := newFleet(t)
	f.Configure("header Cookie gateway=1")
	f.Upstreams = strings.Replace(f.Upstreams, "127.0.0.1", "LocalHost", 1)
	s := f.Start()
	for line, expected := range map[string]string{
		`route={"node":"a"}`:        `a=0; route={"node":"a"}`,
		"lb[node]=1":                "a=0; lb[node]=1",
		"BIGipServer/Common/pool=1": "a=0; BIGipServer/Common/pool=1",
		"pool:80=1":                 "a=0; pool:80=1",
		"a = b c,d=é ; Secure":      "a=b c,d=é",
		"a":                         "a=0",
		"=1":                        "a=0",
		"a=1; domain = .LOCALHOST":  "a=1",
		"a=1; Path=/other; Path=/":  "a=1",

		"a=1; Expires=Thu, 01-Jan-70 00:00:01 GMT":             "",
		"a=1; expires=Thursday, 01-Jan-1970 0:0:1 +0000":       "",
		"a=1; Expires=Thu Jan  1 00:00:01 1970":                "",
		"a=1; Expires=Tue, 01-Jan-69 00:00:01 GMT":             "a=1",
		"a=1; Expires=Mon, 31 Feb 1970 00:00:01 GMT":           "a=1",
		"a=1; Expires=never":                                   "a=1",
		"a=1; Max-Age=60; Expires=Thu, 01-Jan-70 00:00:01 GMT": "a=1",
		"a=1; Max-Age=x; Expires=Thu, 01-Jan-70 00:00:01 GMT":  "",
		"a=1; Max-Age=00":                                      "",
		"a=1; Max-Age=-1":                                      "",
		"a=1; Max-Age=99999999999999999999":                    "a=1",
	} {
		f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			w.Header().Set("Mcp-Session-Id", "s")
			w.Header()["Set-Cookie"] = []string{"a=0", line}
		})
		session := s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
		assertEqual(t, "the cookies after "+line, getSentCookies(f, s, session), strings.TrimSuffix("gateway=1; "+expected, "; "))
	}
}
