//go:build conformance

package conformance

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const (
	upstream = "server"
	user     = "alice"
	maxLinks = 3 // the maximum number of links that the user follows
)

// A scenarioResult is the sidecar's error reason, if any, and the text shown to the user.
type scenarioResult struct{ reason, text string }

// expectedErrors are the scenarios that must not end with the tool's result. The suite would
// pass a client that did nothing in them, so the reason is checked here.
var expectedErrors = map[string]scenarioResult{
	"auth/resource-mismatch":        {"misconfigured", "pin that with `resource`"},
	"auth/metadata-issuer-mismatch": {"misconfigured", "names another issuer"},
	"auth/iss-supported-missing":    {"wrong_issuer", "has no iss parameter"},
	"auth/iss-wrong-issuer":         {"wrong_issuer", "but the request went to"},
	"auth/iss-unexpected":           {"wrong_issuer", "but the request went to"},
	"auth/iss-normalized":           {"wrong_issuer", "but the request went to"},
	"auth/scope-retry-limit":        {"scope_required", "more access"},
}

func driveScenario(t *testing.T, f *harness.Fleet, s scenario) {
	configureScenario(t, f, s)
	expected, expectsError := expectedErrors[s.Name]
	actual := callWithConsent(t, f, f.Start(), s)
	if actual.reason != expected.reason || !strings.Contains(actual.text, expected.text) || !expectsError && actual.text != "test" {
		t.Errorf("the scenario ended with %+v, expected %+v", actual, expected)
	}
}

// callWithConsent calls the tool, follows the link if it gets one, and calls again.
func callWithConsent(t *testing.T, f *harness.Fleet, sidecar *harness.Sidecar, s scenario) scenarioResult {
	for linkCount := 0; ; linkCount++ {
		result, err := callTool(t, f, sidecar, s)
		if rpcError, ok := errors.AsType[*jsonrpc.Error](err); ok && json.Unmarshal(rpcError.Data, &result.ErrorDetails) == nil {
			result.Text = rpcError.Message
		} else if err != nil {
			// If the server rejects the handshake, the link is available only from the status endpoint.
			result.Text, result.ConnectURL = err.Error(), sidecar.GetConnection(user, upstream).ConnectURL
			t.Log(err)
		}
		if result.ConnectURL == "" || linkCount == maxLinks {
			return scenarioResult{result.Reason, result.Text}
		}
		page := f.Open(servers.NewBrowser(user), result.ConnectURL)
		if page.Status != http.StatusOK {
			return scenarioResult{page.Header.Get("X-Sidecar-Error"), page.Body}
		}
	}
}

// callTool creates a new client each time, as a server that supports only revision 2026-07-28 requires.
func callTool(t *testing.T, f *harness.Fleet, sidecar *harness.Sidecar, s scenario) (servers.Result, error) {
	options := servers.AgentOptions{Revision: s.Revision, Transport: jwtTransport{s.Context.IDToken, f.Transport()}}
	agent, err := servers.NewAgent(t.Context(), sidecar.URL("/"+upstream), user, options)
	if err != nil {
		return servers.Result{}, err
	}
	defer agent.Close()
	if _, err := agent.ListToolNames(t.Context()); err != nil {
		return servers.Result{}, err
	}
	return agent.Call(t.Context(), "test-tool")
}

// jwtTransport sends the JWT with which the user signed in to the agent, if there is one.
type jwtTransport struct {
	jwt  string
	next http.RoundTripper
}

func (s jwtTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if s.jwt != "" {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", "Bearer "+s.jwt)
	}
	return s.next.RoundTrip(r)
}
