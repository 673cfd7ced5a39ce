//go:build interop

package interop

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestFrameworksThroughConsentDisconnectAndOutage(t *testing.T) {
	t.Parallel()
	for _, framework := range []string{"ai-sdk", "mastra", "python"} {
		for _, kind := range serverKinds {
			t.Run(framework+"/"+kind, func(t *testing.T) { testFrameworkLifecycle(t, framework, kind) })
		}
	}
}

func newFrameworkCommand(t *testing.T, framework, url string) *exec.Cmd {
	if framework == "python" {
		return newPythonCommand(t, peersDirectory+"framework_client.py", url, "alice")
	}
	return newNodeCommand(t, peersDirectory+"framework-client.js", framework, url, "alice")
}

func testFrameworkLifecycle(t *testing.T, framework, serverKind string) {
	f := newFleet(t)
	startVersionedServer(t, f, serverKind)
	s := f.Start()
	startClient := func() lineClient {
		c := startLineClient(t, newFrameworkCommand(t, framework, s.URL("/notes")))
		c.runCommand[struct{}]("connect")
		return c
	}
	// callOnlyTool expects tool to be the only one, and returns its text.
	callOnlyTool := func(c lineClient, tool string) string {
		t.Helper()
		assertEqual(t, "the tools", c.runCommand[[]string]("listTools"), []string{tool})
		return c.runCommand[servers.Result]("callTool " + tool).Text
	}
	completeConsent := func(c lineClient) {
		t.Helper()
		text := callOnlyTool(c, "connect_notes")
		match := connectLinkPattern.FindStringSubmatch(text)
		assertEqual(t, "whether there is a link in "+text, match != nil, true)
		f.CompleteConsent("alice", match[1])
		assertEqual(t, "whoami after consent", callOnlyTool(c, "whoami"), "alice")
	}

	beforeConsent := startClient()
	completeConsent(beforeConsent)
	afterConsent := startClient()
	assertEqual(t, "whoami of a new client", callOnlyTool(afterConsent, "whoami"), "alice")
	s.Disconnect("alice")
	completeConsent(afterConsent)

	f.Notes.Close()
	clients := []lineClient{beforeConsent, afterConsent, startClient()}
	for _, c := range clients {
		text := callOnlyTool(c, "connect_notes")
		assertEqual(t, "whether the cause is in "+text, strings.Contains(text, "the server did not answer"), true)
	}
	harness.Must(0, f.Notes.Restart())(t)
	for _, c := range clients {
		assertEqual(t, "whoami after the outage", callOnlyTool(c, "whoami"), "alice")
	}
}
