package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"

	_ "github.com/mcpsidecar/mcp-sidecar/caddymodule"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const caddyfile = `{
	admin off
	log {
		level error
	}
	mcp_sidecar {
		%[1]s
		public_url %[2]s/mcp
		browser_user app %[3]s/whoami
		upstream notes %[4]s
	}
}

%[2]s {
	bind 127.0.0.1
	mcp_connect
	mcp_proxy
}
`

// A demoEnvironment is the sidecar and its test servers. After a step fails, later steps do nothing.
type demoEnvironment struct {
	ctx        context.Context
	issuer     *servers.Issuer
	notes      *servers.MCP
	app        *servers.Server
	sidecarURL string
	agents     []agent
	err        error
}

type agent struct {
	*servers.Agent
	user string
}

func newDemoEnvironment(ctx context.Context) (*demoEnvironment, error) {
	env := &demoEnvironment{ctx: ctx, issuer: servers.NewIssuer(), app: servers.NewApp()}
	env.notes = servers.NewMCP(env.issuer)
	env.issuer.SetObserver(func(r servers.Request) { printRequest("issuer", r, r.Form.Get("grant_type")+r.Form.Get("scope")) })
	env.notes.SetObserver(func(r servers.Request) {
		tokenOwner := "no token"
		if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok {
			access, _ := env.issuer.Introspect(token)
			tokenOwner = "token of " + cmp.Or(access.Account, "nobody")
		}
		printRequest("server", r, strings.TrimSpace(r.RPCName()+" ("+tokenOwner+")"))
	})

	portReservation := httptest.NewServer(http.NotFoundHandler())
	env.sidecarURL = portReservation.URL
	portReservation.Close()

	store := "store memory"
	if address := os.Getenv("VAULT_ADDR"); address != "" {
		store = fmt.Sprintf("vault %s {\nmount %s\nprefix demo-%s\n}", address, cmp.Or(os.Getenv("VAULT_MOUNT"), "secret"), rand.Text()[:8])
	}
	fmt.Println("Grants are kept in:", strings.Join(strings.Fields(store), " "))
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt(fmt.Appendf(nil, caddyfile, store, env.sidecarURL, env.app.URL, env.notes.Endpoint()), nil)
	if err != nil {
		return nil, err
	}
	return env, caddy.Load(config, true)
}

func printRequest(serverName string, r servers.Request, detail string) {
	fmt.Println(strings.TrimRight(fmt.Sprintf("    %-7s %d %-4s %s  %s", serverName, r.Status, r.Method, r.Path, detail), " "))
}

func (env *demoEnvironment) close() {
	env.notes.SetObserver(nil)
	env.issuer.SetObserver(nil)
	for _, a := range env.agents {
		a.Close()
	}
	_ = caddy.Stop() // it always returns nil
	env.notes.Close()
	env.issuer.Close()
	env.app.Close()
}

func (env *demoEnvironment) printHeading(title string) {
	if env.err == nil {
		fmt.Printf("\n== %s\n", title)
	}
}

func (env *demoEnvironment) newAgent(user string) agent {
	if env.err != nil {
		return agent{}
	}
	fmt.Printf("%s's MCP client starts\n", user)
	a := agent{user: user}
	a.Agent, env.err = servers.NewAgent(env.ctx, env.sidecarURL+"/notes", user, servers.AgentOptions{NoStream: true})
	if env.err == nil {
		env.agents = append(env.agents, a)
	}
	return a
}

// callTool checks that the tool's result, or the sidecar's error reason, equals expected. It returns
// the connect link, if any.
func (env *demoEnvironment) callTool(a agent, tool, expected string) string {
	if env.err != nil {
		return ""
	}
	fmt.Printf("%s calls %s\n", a.user, tool)
	result, err := a.Call(env.ctx, tool)
	env.err = err
	if err == nil && cmp.Or(result.Reason, result.Text) != expected {
		env.err = fmt.Errorf("%s returned %q, expected %q", tool, cmp.Or(result.Reason, result.Text), expected)
	}
	fmt.Println("  ->", result.Text)
	return result.ConnectURL
}

func (env *demoEnvironment) openConnectLink(a agent, link string) {
	if env.err != nil {
		return
	}
	fmt.Printf("%s opens the link in a browser\n", a.user)
	page, err := servers.NewBrowser(a.user).Open(env.ctx, link)
	env.err = err
	if err == nil && page.Status != http.StatusOK {
		env.err = fmt.Errorf("the browser's final page has status %d: %s", page.Status, page.Body)
	}
}
