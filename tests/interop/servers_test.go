//go:build interop

package interop

import (
	"html"
	"net/http"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// A realServer is an MCP server whose OAuth endpoints and token check are another project's.
type realServer struct {
	name       string
	newCommand func(*testing.T, *harness.Fleet, *gateway) *exec.Cmd
	// stepUpReason is the sidecar's error for a grant that lacks a required scope. It is
	// empty for a server without scopes.
	stepUpReason string
}

var realServers = []realServer{
	{"python-sdk", newPythonSDKCommand("--no-scopes"), ""},
	{"python-sdk-scopes", newPythonSDKCommand(), "scope_required"},
	// FastMCP's built-in verifiers answer a missing scope with 401 invalid_token.
	{"fastmcp", newFastMCPCommand(), "token_rejected"},
	{"fastmcp-403", newFastMCPCommand("--defer-scope-check"), "scope_required"},
	{"better-auth", newBetterAuthCommand, "scope_required"},
}

func newPythonSDKCommand(flags ...string) func(*testing.T, *harness.Fleet, *gateway) *exec.Cmd {
	return func(t *testing.T, _ *harness.Fleet, g *gateway) *exec.Cmd {
		return newPythonCommand(t, peersDirectory+"python_sdk_server.py", g.getServerArgs(flags...)...)
	}
}

// newFastMCPCommand makes the fleet's issuer the upstream provider of OAuthProxy.
func newFastMCPCommand(flags ...string) func(*testing.T, *harness.Fleet, *gateway) *exec.Cmd {
	return func(t *testing.T, f *harness.Fleet, g *gateway) *exec.Cmd {
		client := servers.Client{ID: "fastmcp", Secret: servers.SecretPrefix + "fastmcp", Method: "client_secret_basic", RedirectURI: g.URL + "/auth/callback"}
		f.Issuer.AddClient(client)
		f.Issuer.Intercept("/introspect", func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
			access, active := f.Issuer.Introspect(r.FormValue("token"))
			servers.WriteJSON(w, http.StatusOK,
				servers.Document{"active": active, "client_id": client.ID, "sub": access.Account, "scope": strings.Join(access.Scopes, " ")})
		})
		args := g.getServerArgs("--issuer", f.Issuer.URL, "--client-id", client.ID, "--client-secret", client.Secret)
		return newPythonCommand(t, peersDirectory+"fastmcp_server.py", append(args, flags...)...)
	}
}

func newBetterAuthCommand(t *testing.T, _ *harness.Fleet, g *gateway) *exec.Cmd {
	return newNodeCommand(t, peersDirectory+"better-auth.js", g.getServerArgs()...)
}

func TestRealServersWithOnlyTheURL(t *testing.T) {
	t.Parallel()
	for _, server := range realServers {
		t.Run(server.name, func(t *testing.T) {
			f, g := newFleet(t), startGateway(t)
			startServer(t, server.newCommand(t, f, g), "listening")
			f.Upstreams = "upstream notes " + g.URL + servers.MCPPath
			server.testGrantLifecycle(t, f, g)
		})
	}
}

func (server realServer) testGrantLifecycle(t *testing.T, f *harness.Fleet, g *gateway) {
	users := []string{"alice", "bob"}
	s := f.Start()
	agents := map[string]*harness.Agent{}
	connectAgents := func() {
		for _, user := range users {
			agents[user] = s.NewAgentFor("notes", user, servers.AgentOptions{NoStream: true})
		}
	}
	refreshTokens := map[string]string{}
	assertRefresh := func(users ...string) {
		t.Helper()
		g.invalidateAccessTokens()
		for _, user := range users {
			refreshCount := len(g.findRequests("/token", "grant_type", "refresh_token"))
			agents[user].AssertAccount(user)
			g.assertRefreshCount(refreshCount + 1)
			issued := g.getCredentials()
			refreshTokens[user] = issued[len(issued)-1].RefreshToken
		}
	}

	t.Log("consent and call")
	connectAgents()
	for _, user := range users {
		completeConsent(f, user, requireConsentLink(t, agents[user].Call("whoami"), true))
	}
	for _, user := range users {
		agents[user].AssertAccount(user)
	}
	g.assertRefreshCount(0)

	t.Log("refresh")
	assertRefresh(users...)

	t.Log("sidecar restart")
	s.Stop()
	g.assertNoCredentials(s.Output())
	s = f.Start()
	connectAgents()
	for _, user := range users {
		agents[user].AssertAccount(user)
	}
	g.assertRefreshCount(len(users))
	assertRefresh(users...)

	if server.stepUpReason != "" {
		t.Log("scope step-up")
		g.switchToUpgradedDeployment()
		for _, user := range users {
			link := agents[user].AssertError("whoami", server.stepUpReason).ConnectURL
			if server.stepUpReason == "token_rejected" {
				link = s.GetConnection(user, "notes").ConnectURL
			}
			completeConsent(f, user, link)
			scopes := s.GetConnection(user, "notes").Scopes
			if !slices.Contains(scopes, servers.ReadScope) || !slices.Contains(scopes, servers.WriteScope) {
				t.Fatalf("scopes of %s = %q, expected %s and %s among them", user, scopes, servers.ReadScope, servers.WriteScope)
			}
		}
		connectAgents() // deployments do not share sessions
		assertRefresh(users...)
	}

	t.Log("disconnect")
	s.Disconnect("alice")
	agents["alice"].AssertError("whoami", "consent_required")
	revocation := g.waitForRevocation(refreshTokens["alice"])
	assertRefresh("bob")
	g.assertRefreshTokenRejected(revocation)
	g.assertNoCredentials(s.Output())
}

var hiddenInputPattern = regexp.MustCompile(`<input type="hidden" name="([^"]+)" value="([^"]*)"`)

// completeConsent opens a connect link as user, and approves FastMCP's consent form if it appears.
func completeConsent(f *harness.Fleet, user, link string) {
	t := f.T
	t.Helper()
	if link == "" {
		t.Fatalf("the connect link for %s is empty", user)
	}
	browser := servers.NewBrowser(user)
	page := f.Open(browser, link)
	if strings.Contains(page.Body, `id="consentForm"`) {
		form := url.Values{"action": {"approve"}}
		for _, input := range hiddenInputPattern.FindAllStringSubmatch(page.Body, -1) {
			form.Set(input[1], html.UnescapeString(input[2]))
		}
		page = harness.Must(browser.Submit(t.Context(), "http://"+page.URL.Host, page.URL.String(), form))(t)
	}
	if page.Status != http.StatusOK || !strings.Contains(page.Body, "is connected") {
		t.Fatalf("consent for %s ended at %s with status %d:\n%s", user, page.URL, page.Status, page.Body)
	}
}

var devOutputPattern = regexp.MustCompile(`(?s)MCP client at (\S+).*To connect, open (\S+)\n`)

func TestDevWithRealServers(t *testing.T) {
	t.Parallel()
	for _, server := range realServers {
		if server.name == "fastmcp-403" {
			continue // it differs from fastmcp only in a step-up
		}
		t.Run(server.name, func(t *testing.T) {
			t.Parallel()
			f, g := harness.NewFleetOn(t, nil), startGateway(t)
			startServer(t, server.newCommand(t, f, g), "listening")
			dev := harness.Must(harness.StartProcess(f.NewSidecar().Command("dev", "--port", "0", "--no-browser", g.URL+servers.MCPPath)))(t)
			defer dev.Kill()
			dev.WaitForOutput(t, "To connect, open ")
			harness.WaitUntil(t, "the end of the link", func() bool { return devOutputPattern.MatchString(dev.Output()) })
			match := devOutputPattern.FindStringSubmatch(dev.Output())
			endpoint, link := match[1], match[2]

			completeConsent(f, "alice", link)
			agent := harness.Must(servers.NewAgent(t.Context(), endpoint, "", servers.AgentOptions{NoStream: true}))(t)
			defer agent.Close()
			for refreshCount := range 2 {
				assertEqual(t, "whoami", harness.Must(agent.Call(t.Context(), "whoami"))(t).Text, "alice")
				g.assertRefreshCount(refreshCount)
				g.invalidateAccessTokens()
			}
			g.assertNoCredentials(dev.Output())
		})
	}
}
