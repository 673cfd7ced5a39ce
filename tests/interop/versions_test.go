//go:build interop

package interop

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// serverKinds are the arguments of versioned-server.js.
var serverKinds = []string{"stateless", "both", "older"}

// startVersionedServer makes the upstream notes a gateway that checks tokens for a server of kind.
func startVersionedServer(t *testing.T, f *harness.Fleet, kind string) {
	address := harness.Must(harness.ReserveAddress())(t)
	startServer(t, newNodeCommand(t, peersDirectory+"versioned-server.js", kind, strings.TrimPrefix(address, "127.0.0.1:")), "listening")
	gateway := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, challenger http.Handler) {
		access, isValid := f.Issuer.Introspect(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		if !isValid {
			challenger.ServeHTTP(w, r)
			return
		}
		r.Header.Set("Checked-Account", access.Account)
		gateway.ServeHTTP(w, r)
	})
}

// A notifiedClient counts its tools/list_changed notifications.
type notifiedClient struct {
	client
	countListChanges func() int
}

// dialNotifiedClient returns the SDK's error as connectError if the handshake fails. name is also the user.
func dialNotifiedClient(t *testing.T, s *harness.Sidecar, name string) (c notifiedClient, connectError string) {
	if name == "go" {
		var changeCount atomic.Int32
		options := &mcp.ClientOptions{ToolListChangedHandler: func(context.Context, *mcp.ToolListChangedRequest) { changeCount.Add(1) }}
		agent := s.NewAgentFor("notes", name, servers.AgentOptions{Client: options})
		return notifiedClient{goClient{t, agent}, func() int { return int(changeCount.Load()) }}, ""
	}
	major, offer, _ := strings.Cut(name, "-")
	process := startLineClient(t, newNodeCommand(t, peersDirectory+"client.js", major, offer, s.URL("/notes"), name))
	output := process.sendLine("connect")
	if strings.HasPrefix(output, `{"error"`) {
		return notifiedClient{}, output
	}
	return notifiedClient{typeScriptClient{lineClient: process}, func() int { return process.runCommand[int]("countListChanges") }}, ""
}

// assertNotified runs change, and expects a notification within 5 s, and then the tool.
func (c notifiedClient) assertNotified(t *testing.T, change func(), expectedTool string) {
	t.Helper()
	previousCount := c.countListChanges()
	change()
	changedAt := time.Now()
	harness.WaitUntil(t, "list_changed", func() bool { return c.countListChanges() > previousCount })
	if delay := time.Since(changedAt); delay > 5*time.Second {
		t.Errorf("list_changed came after %s, expected at most 5s", delay)
	}
	assertEqual(t, "the tools after list_changed", c.listTools(), []string{expectedTool})
}

// TestClientAndServerVersions takes 4 clients and 3 servers through a first consent and a disconnect,
// both of which another replica serves.
func TestClientAndServerVersions(t *testing.T) {
	t.Parallel()
	for versionSource, expectedCount := range map[string]int{"learned": 11, "set": 11, "unknown": 9} {
		t.Run(versionSource, func(t *testing.T) {
			t.Parallel()
			var workingCount int
			for _, kind := range serverKinds {
				t.Run(kind, func(t *testing.T) { workingCount += countWorkingClients(t, kind, versionSource) })
			}
			t.Logf("version %s: %d of 12 pairs work", versionSource, workingCount)
			assertEqual(t, "working pairs", workingCount, expectedCount)
		})
	}
}

func countWorkingClients(t *testing.T, serverKind, versionSource string) int {
	f := harness.NewFleet(t)
	startVersionedServer(t, f, serverKind)
	if versionSource == "set" {
		f.Configure("protocol_version %s", map[bool]string{true: latestSessionRevision, false: statelessRevision}[serverKind == "older"])
	}
	agentReplica, browserReplica := f.Start(), f.Start()
	agentReplica.RemoveFromIngress()
	if versionSource == "learned" {
		browserReplica.Connect("first-user")
	}

	// Every client starts before any of them consents.
	clients := map[string]notifiedClient{}
	for _, name := range []string{"v2-pin", "v2-auto", "v1-" + latestSessionRevision, "go"} {
		c, connectError := dialNotifiedClient(t, agentReplica, name)
		if connectError == "" {
			clients[name] = c
			continue
		}
		assertEqual(t, fmt.Sprintf("whether the error of %s has the link: %s", name, connectError), strings.Contains(connectError, f.PublicURL+"/connect/notes"), true)
	}
	for name, c := range clients {
		t.Logf("client %s", name)
		assertEqual(t, "the tools before consent", c.listTools(), []string{"connect_notes"})
		link := requireConsentLink(t, c.callTool("connect_notes"), false)
		c.assertNotified(t, func() { f.CompleteConsent(name, link) }, "whoami")
		assertEqual(t, "whoami", c.callTool("whoami").Text, name)
		assertEqual(t, "connect_notes", c.callTool("connect_notes").Text, "notes is connected. List the tools again to see its own.")
		assertEqual(t, "the lists that the server lacks", c.countNonTools(), 0)
		c.assertNotified(t, func() { browserReplica.Disconnect(name) }, "connect_notes")
	}
	return len(clients)
}
