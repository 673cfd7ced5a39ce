package servers

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// An Agent is a go-sdk client for one user. It has no OAuth code, and adds only
// the X-End-User header.
type Agent struct{ *mcp.ClientSession }

// AgentOptions are all optional.
type AgentOptions struct {
	Revision  string
	Client    *mcp.ClientOptions
	Transport http.RoundTripper
	// NoStream disables the GET stream, which the SDK opens asynchronously.
	NoStream bool
}

type userHeaderTransport struct {
	user string
	next http.RoundTripper
}

func (a userHeaderTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("X-End-User", a.user)
	return a.next.RoundTrip(r)
}

// NewAgent connects to endpoint for user.
func NewAgent(ctx context.Context, endpoint, user string, options AgentOptions) (*Agent, error) {
	if options.Transport == nil {
		options.Transport = http.DefaultTransport
	}
	transport := &mcp.StreamableClientTransport{Endpoint: endpoint, DisableStandaloneSSE: options.NoStream,
		HTTPClient: &http.Client{Transport: userHeaderTransport{user, options.Transport}}}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "agent", Version: "1"}, options.Client).
		Connect(ctx, transport, &mcp.ClientSessionOptions{ProtocolVersion: options.Revision})
	return &Agent{session}, err
}

// ErrorDetails describe an error response that the sidecar generated instead of the upstream.
type ErrorDetails struct {
	Reason     string   `json:"reason"`
	Upstream   string   `json:"upstream"`
	ConnectURL string   `json:"connect_url"`
	Scopes     []string `json:"scopes"`
}

// A Result is the result of a tool call.
type Result struct {
	Text    string
	IsError bool
	ErrorDetails
}

// Call calls a tool that takes no arguments.
func (a *Agent) Call(ctx context.Context, tool string) (Result, error) {
	reply, err := a.CallTool(ctx, &mcp.CallToolParams{Name: tool})
	if err != nil {
		return Result{}, err
	}
	result := Result{IsError: reply.IsError}
	for _, content := range reply.Content {
		if text, ok := content.(*mcp.TextContent); ok {
			result.Text += text.Text
		}
	}
	details, err := json.Marshal(reply.Meta["mcp-sidecar/error"])
	if err != nil {
		return Result{}, err
	}
	err = json.Unmarshal(details, &result.ErrorDetails)
	return result, err
}

// ListToolNames lists the server's tools.
func (a *Agent) ListToolNames(ctx context.Context) ([]string, error) {
	var names []string
	for tool, err := range a.Tools(ctx, nil) {
		if err != nil {
			return nil, err
		}
		names = append(names, tool.Name)
	}
	return names, nil
}
