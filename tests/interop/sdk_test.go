//go:build interop

package interop

import (
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const (
	latestSessionRevision = "2025-11-25"
	statelessRevision     = "2026-07-28"
)

var (
	sessionRevisions = []string{"2025-03-26", "2025-06-18", latestSessionRevision}
	notesTools       = []string{"wait", "whoami", "write_note"}
)

// A client is an SDK's client for one user. An error from the SDK fails the test.
type client interface {
	revision() string
	listTools() []string
	sendPing()
	// countNonTools counts the prompts, resources and templates.
	countNonTools() int
	callTool(tool string) servers.Result
	closeSession()
}

// A dialer creates a client of the upstream notes.
type dialer func(t *testing.T, s *harness.Sidecar, user string) client

func TestSDKsBeforeAcrossAndAfterConsent(t *testing.T) {
	t.Parallel()
	run := func(sdk string, dial dialer, revision, stubRevision string) {
		t.Run(sdk+"/"+revision, func(t *testing.T) { testConsentLifecycle(t, dial, revision, stubRevision) })
	}
	for _, revision := range sessionRevisions {
		run("go", newGoDialer(revision), revision, revision)
		run("typescript-v2", newTypeScriptDialer("v2", revision), revision, revision)
		// Version 1 always offers its newest, and negotiates the others with older servers.
		run("typescript-v1", newTypeScriptDialer("v1", latestSessionRevision), revision, latestSessionRevision)
	}
	run("go", newGoDialer(statelessRevision), statelessRevision, latestSessionRevision)
	run("typescript-v2", newTypeScriptDialer("v2", "auto"), statelessRevision, latestSessionRevision)
}

// testConsentLifecycle follows a user from before consent to after disconnecting, at a
// server whose newest revision is the given one.
func testConsentLifecycle(t *testing.T, dial dialer, revision, stubRevision string) {
	f := newFleet(t)
	setMaxRevision(f.Notes, revision)
	s := f.Start()
	lastRevision := func() string {
		sent := slices.DeleteFunc(f.Notes.Requests(servers.MCPPath), func(r servers.Request) bool { return r.RPCName() != "tools/call whoami" })
		return sent[len(sent)-1].Header.Get("Mcp-Protocol-Version")
	}

	existing := dial(t, s, "alice")
	assertEqual(t, "the stub server's revision", existing.revision(), stubRevision)
	assertEqual(t, "the stub server's tools", existing.listTools(), []string{"connect_notes"})
	existing.sendPing()
	assertEqual(t, "the stub server's prompts and resources", existing.countNonTools(), 0)
	requireConsentLink(t, existing.callTool("whoami"), true)
	f.CompleteConsent("alice", requireConsentLink(t, existing.callTool("connect_notes"), false))

	assertEqual(t, "connect_notes across consent", existing.callTool("connect_notes").Text, "notes is connected. List the tools again to see its own.")
	assertEqual(t, "the tools across consent", existing.listTools(), notesTools)
	assertEqual(t, "whoami across consent", existing.callTool("whoami").Text, "alice")
	assertEqual(t, "the revision at the server across consent", lastRevision(), min(revision, stubRevision))

	fresh := dial(t, s, "alice")
	assertEqual(t, "the revision after consent", fresh.revision(), revision)
	assertEqual(t, "the tools after consent", fresh.listTools(), notesTools)
	f.Issuer.InvalidateAccessTokens()
	assertEqual(t, "whoami after a refresh", fresh.callTool("whoami").Text, "alice")
	assertEqual(t, "the revision at the server after consent", lastRevision(), revision)

	// The sidecar's responses must also work for a client that initialized with the real server.
	s.Disconnect("alice")
	assertEqual(t, "the tools after disconnecting", fresh.listTools(), []string{"connect_notes"})
	f.CompleteConsent("alice", requireConsentLink(t, fresh.callTool("whoami"), true))
	for _, c := range []client{existing, fresh} {
		assertEqual(t, "whoami after connecting again", c.callTool("whoami").Text, "alice")
		c.closeSession()
	}
}

// A client that does not fall back from server/discover cannot use the stub server while the
// server's version is unknown.
func TestClientPinnedToTheStatelessRevisionNeedsConsentFirst(t *testing.T) {
	f := newFleet(t)
	setMaxRevision(f.Notes, statelessRevision)
	s := f.Start()
	early := startLineClient(t, newNodeCommand(t, peersDirectory+"client.js", "v2", "pin", s.URL("/notes"), "alice"))
	output := early.sendLine("connect")
	if !strings.Contains(output, f.PublicURL+"/connect/notes") {
		t.Errorf("connecting before consent returned %s", output)
	}

	s.Connect("alice")
	pinned := newTypeScriptDialer("v2", "pin")(t, s, "alice")
	assertEqual(t, "the revision", pinned.revision(), statelessRevision)
	assertEqual(t, "whoami", pinned.callTool("whoami").Text, "alice")
}

// requireConsentLink expects a result that asks for consent, with the link in its text.
func requireConsentLink(t *testing.T, result servers.Result, isError bool) string {
	t.Helper()
	if result.Reason != "consent_required" || result.IsError != isError || result.ConnectURL == "" || !strings.Contains(result.Text, result.ConnectURL) {
		t.Fatalf("got %+v, expected a link and IsError %v", result, isError)
	}
	return result.ConnectURL
}

var offeredRevision = regexp.MustCompile(`"protocolVersion":"[^"]*"`)

// setMaxRevision makes the server answer every initialize with an older revision.
func setMaxRevision(server *servers.MCP, revision string) {
	if revision == statelessRevision {
		server.SetOptions(servers.MCPOptions{Stateless: true})
		return
	}
	server.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(offeredRevision.ReplaceAllString(string(body), `"protocolVersion":"`+revision+`"`)))
		next.ServeHTTP(w, r)
	})
}

type goClient struct {
	t     *testing.T
	agent *harness.Agent
}

func newGoDialer(revision string) dialer {
	return func(t *testing.T, s *harness.Sidecar, user string) client {
		return goClient{t, s.NewAgentFor("notes", user, servers.AgentOptions{Revision: revision})}
	}
}

func (c goClient) revision() string { return c.agent.InitializeResult().ProtocolVersion }
func (c goClient) listTools() []string {
	return harness.Must(c.agent.ListToolNames(c.t.Context()))(c.t)
}
func (c goClient) callTool(tool string) servers.Result { return c.agent.Call(tool) }
func (c goClient) closeSession()                       { assertEqual(c.t, "closing", c.agent.Close(), nil) }

func (c goClient) sendPing() { assertEqual(c.t, "ping", c.agent.Ping(c.t.Context(), nil), nil) }

func (c goClient) countNonTools() int {
	t, ctx := c.t, c.t.Context()
	return len(harness.Must(c.agent.ListPrompts(ctx, nil))(t).Prompts) +
		len(harness.Must(c.agent.ListResources(ctx, nil))(t).Resources) +
		len(harness.Must(c.agent.ListResourceTemplates(ctx, nil))(t).ResourceTemplates)
}

type typeScriptClient struct {
	lineClient
	negotiatedRevision string
}

func newTypeScriptDialer(major, offer string) dialer {
	return func(t *testing.T, s *harness.Sidecar, user string) client {
		d := startLineClient(t, newNodeCommand(t, peersDirectory+"client.js", major, offer, s.URL("/notes"), user))
		return typeScriptClient{d, d.runCommand[string]("connect")}
	}
}

func (c typeScriptClient) revision() string   { return c.negotiatedRevision }
func (c typeScriptClient) sendPing()          { c.runCommand[struct{}]("ping") }
func (c typeScriptClient) countNonTools() int { return c.runCommand[int]("countNonTools") }
func (c typeScriptClient) closeSession()      { c.runCommand[struct{}]("closeSession") }

func (c typeScriptClient) listTools() []string {
	return slices.Sorted(slices.Values(c.runCommand[[]string]("listTools")))
}

func (c typeScriptClient) callTool(tool string) servers.Result {
	return c.runCommand[servers.Result]("callTool " + tool)
}

func (c lineClient) runCommand[T any](line string) T {
	c.t.Helper()
	var reply struct {
		Value T
		Error string
	}
	output := c.sendLine(line)
	if json.Unmarshal([]byte(output), &reply) != nil || reply.Error != "" {
		c.t.Fatalf("%s returned %q", line, output)
	}
	return reply.Value
}
