//go:build interop

package interop

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// A recipe is a program of examples/, run as its comment says.
type recipe struct {
	name    string
	command func(t *testing.T, args ...string) *exec.Cmd
	// toolName is the format of a tool's name, given its upstream and its own.
	toolName string
}

func TestRecipes(t *testing.T) {
	t.Parallel()
	binary := filepath.Join(t.TempDir(), "gosdk")
	if out, err := exec.Command("go", "build", "-o", binary, filepath.Join(harness.RepositoryRoot(), "examples/gosdk")).CombinedOutput(); err != nil {
		t.Fatalf("building the recipe: %v\n%s", err, out)
	}
	script := func(name string) func(*testing.T, ...string) *exec.Cmd {
		return func(t *testing.T, args ...string) *exec.Cmd { return newNodeCommand(t, "examples/node/"+name, args...) }
	}
	for _, r := range []recipe{
		{"gosdk", func(_ *testing.T, args ...string) *exec.Cmd { return exec.Command(binary, args...) }, "%s__%s"},
		{"langchain", script("langchain.js"), "%s_%s"},
		{"openai-agents", script("openai-agents.js"), "mcp_%s__%s"},
		{"openai-agents-python", func(t *testing.T, args ...string) *exec.Cmd {
			return newPythonCommand(t, "examples/python/openai_agents.py", args...)
		}, "%s__%s"},
	} {
		t.Run(r.name, r.testTwoUsers)
	}
}

// testTwoUsers has an upstream with sessions, notes, and a stateless one, code.
func (r recipe) testTwoUsers(t *testing.T) {
	f := newFleet(t)
	code := f.NewMCP(f.NewIssuer())
	setMaxRevision(code, statelessRevision)
	f.Upstreams += "upstream code " + code.Endpoint()
	s := f.Start()
	start := func() runningRecipe {
		return runningRecipe{startLineClient(t, r.command(t, s.URL(""), "notes", "code")), r}
	}
	s.ConnectTo("notes", "alice")
	s.ConnectTo("code", "bob")

	// An upstream that is not connected does not affect the others, and offers its link.
	existing := start()
	existing.assertConnected("alice", "notes")
	existing.assertConnected("bob", "code")
	f.CompleteConsent("alice", existing.requireConnectLink("alice", "code", "connect_code"))
	existing.assertConnected("bob", "code")
	f.CompleteConsent("bob", existing.requireConnectLink("bob", "notes", "connect_notes"))

	fresh := start()
	for _, program := range []runningRecipe{existing, fresh} {
		program.assertConnected("alice", "notes", "code")
		program.assertConnected("bob", "notes", "code")
	}

	// A link also reaches the model from a real tool: for more scope, or a revoked grant.
	for _, upstream := range []string{"notes", "code"} {
		f.CompleteConsent("bob", fresh.requireConnectLink("bob", upstream, "write_note"))
		assertEqual(t, "write_note", fresh.callTool("bob", upstream, "write_note"), "written for bob")
	}
	f.Issuer.RevokeAccount("alice")
	f.CompleteConsent("alice", existing.requireConnectLink("alice", "notes", "whoami"))
	existing.assertConnected("alice", "notes", "code")

	for _, request := range slices.Concat(f.Notes.Requests(servers.MCPPath), code.Requests(servers.MCPPath)) {
		assertEqual(t, "the user's name at the server", request.Header.Get("X-End-User"), "")
	}
}

type runningRecipe struct {
	lineClient
	recipe
}

func (r runningRecipe) callTool(user, upstream, tool string) string {
	r.t.Helper()
	return r.sendLine(user + " " + fmt.Sprintf(r.toolName, upstream, tool))
}

// assertConnected expects the real tools of the connected upstreams, acting as user, and the
// stub server's tool for the rest.
func (r runningRecipe) assertConnected(user string, connected ...string) {
	r.t.Helper()
	var expected []string
	for _, upstream := range []string{"code", "notes"} {
		tools := []string{"connect_" + upstream}
		if slices.Contains(connected, upstream) {
			tools = notesTools
		}
		for _, tool := range tools {
			expected = append(expected, fmt.Sprintf(r.toolName, upstream, tool))
		}
	}
	assertEqual(r.t, user+"'s tools", slices.Sorted(strings.FieldsSeq(r.sendLine(user))), expected)
	for _, upstream := range connected {
		assertEqual(r.t, "whoami at "+upstream, r.callTool(user, upstream, "whoami"), user)
	}
}

var connectLinkPattern = regexp.MustCompile(`^Th.* open this link, then try again: (http\S+)$`)

// requireConnectLink expects a tool's result, not an exception, that holds a link.
func (r runningRecipe) requireConnectLink(user, upstream, tool string) string {
	r.t.Helper()
	result := r.callTool(user, upstream, tool)
	match := connectLinkPattern.FindStringSubmatch(result)
	if match == nil {
		r.t.Fatalf("%s returned %q, with no link", tool, result)
	}
	return match[1]
}
