// Demo runs the real sidecar between a go-sdk agent and an MCP server with its
// issuer, all on loopback, and prints each request as the servers see it.
//
//	go run ./examples/demo
//
// Grants are kept in memory. With VAULT_ADDR and VAULT_TOKEN set they are kept in
// Vault, on the KV v2 mount that VAULT_MOUNT names, or else "secret", as a dev server has.
package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	env, err := newDemoEnvironment(ctx)
	if err == nil {
		err = runScenarios(env)
	}
	cancel()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func runScenarios(env *demoEnvironment) error {
	defer env.close()

	env.printHeading("Two users connect, each to their own account")
	alice, bob := env.newAgent("alice"), env.newAgent("bob")
	env.openConnectLink(alice, env.callTool(alice, "connect_notes", "consent_required"))
	env.callTool(alice, "whoami", "alice")
	env.openConnectLink(bob, env.callTool(bob, "connect_notes", "consent_required"))
	env.callTool(bob, "whoami", "bob")

	env.printHeading("The access token stops working: one silent refresh, which rotates the refresh token")
	env.issuer.InvalidateAccessTokens()
	env.callTool(alice, "whoami", "alice")

	env.printHeading("A tool needs a scope that was not granted")
	env.openConnectLink(alice, env.callTool(alice, "write_note", "scope_required"))
	env.callTool(alice, "write_note", "written for alice")

	env.printHeading("The issuer deletes the sidecar's client: one new registration, and a new consent")
	env.issuer.DeleteClients()
	env.openConnectLink(bob, env.callTool(bob, "whoami", "consent_required"))
	env.callTool(bob, "whoami", "bob")

	env.printHeading("The server requires another audience: three calls, one token request, no refresh storm")
	env.notes.SetOptions(servers.MCPOptions{Audience: "https://other.example/mcp"})
	for range 3 {
		env.callTool(bob, "whoami", "token_rejected")
	}

	env.printHeading("The server is fixed, and the next call works")
	env.notes.SetOptions(servers.MCPOptions{})
	env.callTool(bob, "whoami", "bob")

	if env.err == nil {
		refreshes := slices.DeleteFunc(env.issuer.TokenRequests("refresh_token"), servers.Request.IsClientProbe)
		fmt.Printf("\nDone: %d refreshes, %d refresh tokens reused, and the agent never held a token.\n", len(refreshes), env.issuer.ReuseCount())
	}
	return env.err
}
