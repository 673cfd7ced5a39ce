package tests

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const (
	rootMetadataPath = "/.well-known/oauth-protected-resource"
	openIDPath       = "/.well-known/openid-configuration"
)

var notFound = servers.ReplyWith(http.StatusNotFound, "")

// setChallenges replaces the server's response to a request with no token.
func setChallenges(f *harness.Fleet, challenges ...string) {
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Header.Get("Authorization") != "" {
			next.ServeHTTP(w, r)
			return
		}
		w.Header()["Www-Authenticate"] = challenges
		w.WriteHeader(http.StatusUnauthorized)
	})
}

func serveDocument(document servers.Document) servers.Interceptor {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		servers.WriteJSON(w, http.StatusOK, document)
	}
}

func setField(field string, value any) servers.Interceptor {
	return servers.EditJSON(func(d servers.Document) {
		d[field] = value
		if value == nil {
			delete(d, field)
		}
	})
}

func listPaths(requests []servers.Request) (all []string) {
	for _, r := range requests {
		all = append(all, r.Path)
	}
	return all
}

// assertConsentAndRefresh connects alice through the link of a rejected call, and then forces a refresh.
func assertConsentAndRefresh(f *harness.Fleet, s *harness.Sidecar) {
	f.T.Helper()
	agent := s.NewAgent("alice")
	f.CompleteConsent("alice", agent.AssertError("whoami", "consent_required").ConnectURL)
	f.Issuer.InvalidateAccessTokens()
	agent.AssertAccount("alice")
}

func TestDiscoveryToleratesNonconformingServers(t *testing.T) {
	page := servers.ReplyWith(http.StatusOK, "<!doctype html><title>App</title>", "Content-Type", "text/html")
	for name, setUp := range map[string]func(*harness.Fleet){
		"Bearer without parameters":         func(f *harness.Fleet) { setChallenges(f, "Bearer") },
		"no challenge":                      func(f *harness.Fleet) { setChallenges(f) },
		"a challenge URL that is not found": func(f *harness.Fleet) { setChallenges(f, `Bearer resource_metadata="`+f.Notes.URL+`/gone"`) },
		"several challenges, and its own URL": func(f *harness.Fleet) {
			setChallenges(f, `Basic realm="a, b", Negotiate abc==, bearer realm=x resource_metadata=/elsewhere`)
			f.Notes.Intercept("/elsewhere", serveDocument(f.Notes.Metadata()))
			f.Notes.Intercept(servers.ResourceMetadataPath, notFound)
		},
		"a challenge URL that is not allowed": func(f *harness.Fleet) { setChallenges(f, `Bearer resource_metadata="ftp://127.0.0.1/metadata"`) },
		"a web page, then the root": func(f *harness.Fleet) {
			f.Notes.Intercept(servers.ResourceMetadataPath, page)
			f.Notes.Intercept(rootMetadataPath, serveDocument(f.Notes.Metadata()))
		},
		"a 401, then the root": func(f *harness.Fleet) {
			f.Notes.Intercept(servers.ResourceMetadataPath, servers.ReplyWith(http.StatusUnauthorized, `{"error":"no"}`))
			f.Notes.Intercept(rootMetadataPath, serveDocument(f.Notes.Metadata()))
		},
		"only OpenID discovery": func(f *harness.Fleet) {
			f.Issuer.Intercept(servers.IssuerMetadataPath, page)
			f.Issuer.Intercept(openIDPath, serveDocument(f.Issuer.Metadata()))
		},
		"an issuer listed with a slash": func(f *harness.Fleet) {
			f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", []string{f.Issuer.URL + "/"}))
		},
		"unexpected JSON types": func(f *harness.Fleet) {
			f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", f.Issuer.URL))
			f.Issuer.Intercept(servers.IssuerMetadataPath, servers.EditJSON(func(d servers.Document) {
				d["scopes_supported"], d["revocation_endpoint"], d["client_id_metadata_document_supported"] = 7, false, "no"
			}))
		},
		"the origin as resource":  func(f *harness.Fleet) { f.Notes.SetOptions(servers.MCPOptions{Resource: f.Notes.URL + "/"}) },
		"a resource with a slash": func(f *harness.Fleet) { f.Notes.SetOptions(servers.MCPOptions{Resource: f.Notes.Endpoint() + "/"}) },
		"a URL with a slash, in capitals": func(f *harness.Fleet) {
			f.Upstreams = "upstream notes " + strings.Replace(f.Notes.Endpoint(), "http", "HTTP", 1) + "/ {\nissuer " + f.Issuer.URL + "/\n}"
		},
		"only tools/call requires a token": func(f *harness.Fleet) {
			f.Notes.SetOptions(servers.MCPOptions{PublicMethods: []string{"", "server/discover", "initialize", "notifications/initialized", "tools/list"}})
		},
		"a configured issuer, and no resource metadata": func(f *harness.Fleet) {
			f.Notes.Intercept(servers.ResourceMetadataPath, notFound)
			f.Configure("issuer %s", f.Issuer.URL)
		},
		"the server is its own issuer": func(f *harness.Fleet) {
			metadata := f.Issuer.Metadata()
			metadata["issuer"] = f.Notes.URL
			f.Notes.Intercept(servers.ResourceMetadataPath, notFound)
			f.Notes.Intercept(servers.IssuerMetadataPath, serveDocument(metadata))
			setCallbackIssuer(f, f.Notes.URL)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			setUp(f)
			assertConsentAndRefresh(f, f.Start())
		})
	}
}

// setCallbackIssuer sets the iss parameter of the issuer's callbacks to name.
func setCallbackIssuer(f *harness.Fleet, name string) {
	f.Issuer.Intercept("/authorize", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		recorder := httptest.NewRecorder()
		next.ServeHTTP(recorder, r)
		callback, _ := url.Parse(recorder.Header().Get("Location"))
		http.Redirect(w, r, withQuery(callback, func(q url.Values) { q.Set("iss", name) }), http.StatusFound)
	})
}

func TestIssuerWithAPathIsTriedInOrder(t *testing.T) {
	f := newFleet(t)
	issuer, metadata := f.Issuer.URL+"/tenant", f.Issuer.Metadata()
	metadata["issuer"] = issuer
	f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", []string{issuer}))
	f.Issuer.Intercept("/tenant"+openIDPath, serveDocument(metadata))
	setCallbackIssuer(f, issuer)
	assertConsentAndRefresh(f, f.Start())
	assertEqual(t, "the order", listPaths(f.Issuer.Requests("/")[:3]), []string{servers.IssuerMetadataPath + "/tenant", openIDPath + "/tenant", "/tenant" + openIDPath})
}

// Each case is rejected by default, with a message that contains both values and the setting, and
// works with that setting.
func TestStrictCasesNameTheirSetting(t *testing.T) {
	for name, setUp := range map[string]func(*harness.Fleet) (expectedText []string, setting string){
		"metadata names another issuer": func(f *harness.Fleet) ([]string, string) {
			const name = "https://login.example/{tenantid}/v2.0"
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("issuer", name))
			setCallbackIssuer(f, name)
			return []string{f.Issuer.URL, name, "`metadata_issuer`"}, "metadata_issuer " + name
		},
		"a resource at another origin": func(f *harness.Fleet) ([]string, string) {
			f.Notes.SetOptions(servers.MCPOptions{Resource: "api://notes"})
			return []string{f.Notes.Endpoint(), "api://notes", "`resource`"}, "resource api://notes"
		},
		"a resource that is only a string prefix": func(f *harness.Fleet) ([]string, string) {
			f.Notes.SetOptions(servers.MCPOptions{Resource: f.Notes.URL + "/m"})
			return []string{f.Notes.Endpoint(), "`resource`"}, "resource " + f.Notes.URL + "/m"
		},
		"no PKCE method": func(f *harness.Fleet) ([]string, string) {
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("code_challenge_methods_supported", nil))
			return []string{"S256", "no method", "`assume_pkce`"}, "assume_pkce"
		},
		"only plain PKCE": func(f *harness.Fleet) ([]string, string) {
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("code_challenge_methods_supported", []string{"plain"}))
			return []string{"S256", "plain", "`assume_pkce`"}, "assume_pkce"
		},
		"no metadata at all": func(f *harness.Fleet) ([]string, string) {
			f.Notes.Intercept(servers.ResourceMetadataPath, notFound)
			f.Issuer.Intercept(servers.IssuerMetadataPath, notFound)
			f.Issuer.AddClient(servers.Client{ID: "ours", Method: "none", RedirectURI: f.CallbackURL("notes")})
			return []string{"publishes no metadata", "`issuer`", "`guess_endpoints`"},
				fmt.Sprintf("issuer %[1]s\nclient_id ours\nauthorization_endpoint %[1]s/authorize\ntoken_endpoint %[1]s/token", f.Issuer.URL)
		},
		"no issuer metadata": func(f *harness.Fleet) ([]string, string) {
			f.Issuer.Intercept(servers.IssuerMetadataPath, notFound)
			return []string{f.Issuer.URL + openIDPath, "`token_endpoint`"}, "guess_endpoints"
		},
		"an issuer that is not the configured one": func(f *harness.Fleet) ([]string, string) {
			other := f.NewIssuer()
			f.Configure("issuer %s", other.URL)
			return []string{other.URL, f.Issuer.URL, "`issuer`"}, "issuer " + f.Issuer.URL
		},
		"a script as authorization endpoint": func(f *harness.Fleet) ([]string, string) {
			f.Issuer.Intercept(servers.IssuerMetadataPath, setField("authorization_endpoint", "javascript:alert(1)"))
			f.Issuer.AddClient(servers.Client{ID: "ours", Method: "none", RedirectURI: f.CallbackURL("notes")})
			return []string{"javascript:", "must be https", "`authorization_endpoint`"},
				fmt.Sprintf("issuer %[1]s\nclient_id ours\nauthorization_endpoint %[1]s/authorize\ntoken_endpoint %[1]s/token", f.Issuer.URL)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			expectedText, setting := setUp(f)
			s := f.Start()
			reply := s.Post("alice", harness.FormatToolCall("whoami"))
			assertEqual(t, "the response", summarizeReply(reply), "200 misconfigured")
			assertContains(t, "the message", reply.Body, append(expectedText, "Step discovery")...)
			s.WaitForOutput(t, `"step":"discovery"`)
			baselineCount := len(f.Notes.Requests("/.well-known"))
			s.Post("bob", harness.FormatToolCall("whoami"))
			assertEqual(t, "requests for metadata on the next call", len(f.Notes.Requests("/.well-known"))-baselineCount, 0)
			assertEqual(t, "registrations", len(f.Issuer.Requests("/register")), 0)

			f.Configure("%s", setting)
			s.Reload()
			assertConsentAndRefresh(f, s)
		})
	}
}

func TestStoredDiscoveryDoesNotOutliveItsSetting(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept(servers.IssuerMetadataPath, setField("code_challenge_methods_supported", nil))
	f.Configure("assume_pkce")
	s := f.Start()
	assertEqual(t, "with the setting", s.Post("alice", harness.FormatToolCall("whoami")).Reason(), "consent_required")
	f.Configure("")
	s.Reload()
	assertEqual(t, "without", s.Post("alice", harness.FormatToolCall("whoami")).Reason(), "misconfigured")
}

func TestMetadataServerErrorIsTransient(t *testing.T) {
	f := newFleet(t)
	f.Notes.Intercept(servers.ResourceMetadataPath, servers.ReplyWith(http.StatusBadGateway, "oops"))
	s := f.Start()
	reply := s.Post("alice", `{"jsonrpc":"2.0","method":"notifications/cancelled"}`)
	assertEqual(t, "the response", summarizeReply(reply)+" "+reply.Header.Get("Retry-After"), "503 issuer_unavailable 1")
	assertEqual(t, "metadata requested", listPaths(f.Notes.Requests("/.well-known")), []string{servers.ResourceMetadataPath})

	f.Notes.Intercept(servers.ResourceMetadataPath, nil)
	harness.WaitUntil(t, "discovery", func() bool { return s.Post("alice", formatRequest("ping")).Reason() == "consent_required" })
}

func TestNewProcessMakesNoDiscoveryCall(t *testing.T) {
	f := newFleet(t)
	first := f.Start()
	first.Connect("alice")
	first.Stop()
	for _, r := range f.Notes.Requests(servers.MCPPath) {
		assertNotContains(t, "a probe", r.RPCName(), "tools/call")
	}
	countDiscoveryRequests := func() int {
		return len(f.Notes.Requests("/.well-known")) + len(f.Issuer.Requests("/.well-known")) + len(f.Issuer.Requests("/register"))
	}
	before := countDiscoveryRequests()

	s := f.Start()
	f.Issuer.InvalidateAccessTokens()
	s.NewAgent("alice").AssertAccount("alice")
	f.CompleteConsent("bob", s.NewAgent("bob").AssertError("whoami", "consent_required").ConnectURL)
	assertEqual(t, "discovery and registration requests", countDiscoveryRequests()-before, 0)
}

func TestIssuerIsChosenAndKept(t *testing.T) {
	f := newFleet(t)
	other := f.NewIssuer()
	list := func(issuers ...string) {
		f.Notes.Intercept(servers.ResourceMetadataPath, setField("authorization_servers", issuers))
	}
	list(f.Issuer.URL, other.URL)
	s := f.Start()
	s.Connect("alice") // the first issuer

	list(other.URL, f.Issuer.URL)
	f.Notes.SetOptions(servers.MCPOptions{RejectedAccounts: []string{"alice"}})
	s.Post("alice", formatRequest("ping")) // triggers a reload of the list
	assertEqual(t, "reads of the list", len(f.Notes.Requests(servers.ResourceMetadataPath)), 2)
	f.Notes.SetOptions(servers.MCPOptions{})
	s.NewAgent("alice").AssertAccount("alice") // the issuer in use
	s.Stop()

	for _, key := range f.Vault.ListKeys(t, harness.Mount, f.Prefix+"/upstreams") {
		harness.Must(f.Vault.Root.Logical().Delete(harness.Mount + "/metadata/" + key))(t)
	}
	s = f.Start()
	s.NewAgent("alice").AssertAccount("alice") // the issuer that has a registered client
	assertEqual(t, "requests to the other issuer", len(other.Requests("/")), 0)

	list(f.Issuer.URL, other.URL)
	f.Notes.SetOptions(servers.MCPOptions{Issuer: other})
	f.Configure("issuer %s", other.URL)
	s.Reload()
	s.Connect("bob") // the configured issuer
	assertEqual(t, "exchanges at the configured issuer", len(other.Requests("/token")), 1)
}

func TestNewIssuerReceivesNoOldCredentials(t *testing.T) {
	f := newFleet(t)
	a, b := f.Start(), f.Start()
	a.Connect("alice")
	onA, carolOnB := a.NewAgent("alice"), b.NewAgent("carol")
	newIssuer := f.NewIssuer()
	f.Notes.SetOptions(servers.MCPOptions{Issuer: newIssuer})

	link := onA.AssertError("whoami", "consent_required").ConnectURL
	assertEqual(t, "requests to the new issuer", listPaths(newIssuer.Requests("/")), []string{servers.IssuerMetadataPath, "/register"})
	f.CompleteConsent("alice", link)
	onA.AssertAccount("alice")
	assertEqual(t, "refreshes at the new issuer", len(newIssuer.TokenRequests("refresh_token")), 0)

	a.Connect("carol")
	carolOnB.AssertAccount("carol") // on a replica that knew only the old issuer
}

func TestBlockedMetadataKeepsGrantsUsable(t *testing.T) {
	firewall := servers.ReplyWith(http.StatusForbidden, "<html>blocked</html>")
	for name, setUp := range map[string]func(*harness.Fleet){
		"at the server, whose root has other metadata": func(f *harness.Fleet) {
			f.Notes.Intercept(servers.ResourceMetadataPath, firewall)
			f.Notes.Intercept(rootMetadataPath, serveDocument(servers.Document{"resource": f.Notes.URL, "authorization_servers": []string{f.Issuer.URL}}))
		},
		"at the issuer": func(f *harness.Fleet) { f.Issuer.Intercept(servers.IssuerMetadataPath, firewall) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			s := f.Start()
			s.Connect("alice")
			s.Connect("bob")
			alice := s.NewAgent("alice")
			setUp(f)
			f.Notes.SetOptions(servers.MCPOptions{RejectedAccounts: []string{"alice"}})
			alice.AssertError("whoami", "token_rejected")
			assertEqual(t, "deferred discoveries", s.SumMetric("discoveries_total", `outcome="issuer_unavailable"`), 1)
			f.Start().NewAgent("bob").AssertAccount("bob")
		})
	}
}

func TestDisconnectRevokesGrantsForEarlierResources(t *testing.T) {
	f := newFleet(t)
	upstreams := f.Upstreams
	s := f.Start()
	s.Connect("alice")
	f.Configure("resource %s", f.Notes.URL)
	s.Reload()
	s.Disconnect("alice")
	assertEqual(t, "revocations", len(f.Issuer.Requests("/revoke")), 1)
	f.Upstreams = upstreams
	s.Reload()
	assertEqual(t, "alice's call", s.Post("alice", formatRequest("ping")).Reason(), "consent_required")
}
