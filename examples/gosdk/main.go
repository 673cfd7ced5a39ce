// Gosdk is a recipe for the MCP Go SDK: one client for each user and upstream, with
// one header and no OAuth code.
//
//	go run ./examples/gosdk http://127.0.0.1:8080 notes code
//
// Your input replaces the model. Type "alice" to list her tools, and "alice notes__whoami" to
// call one.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// userHeaderTransport sets X-End-User on every request of one client.
type userHeaderTransport string

func (user userHeaderTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("X-End-User", string(user))
	return http.DefaultTransport.RoundTrip(r)
}

// userSessions holds one user's sessions, by upstream. Never share them: the SDK caches results.
type userSessions map[string]*mcp.ClientSession

// connectSessions succeeds whether or not the user has connected their accounts.
func connectSessions(ctx context.Context, sidecarURL string, upstreams []string, user string) (userSessions, error) {
	client := mcp.NewClient(&mcp.Implementation{Name: "recipe", Version: "1"}, nil)
	sessions := userSessions{}
	for _, upstream := range upstreams {
		session, err := client.Connect(ctx, &mcp.StreamableClientTransport{
			Endpoint:   sidecarURL + "/" + upstream,
			HTTPClient: &http.Client{Transport: userHeaderTransport(user)},
		}, nil)
		if err != nil {
			sessions.close()
			return nil, fmt.Errorf("connecting to %s: %w", upstream, err)
		}
		sessions[upstream] = session
	}
	return sessions, nil
}

// listTools returns the tool names. Call it on each turn, since consent changes them.
func (sessions userSessions) listTools(ctx context.Context) (string, error) {
	var names []string
	for upstream, session := range sessions {
		for tool, err := range session.Tools(ctx, nil) {
			if err != nil {
				return "", fmt.Errorf("listing the tools of %s: %w", upstream, err)
			}
			names = append(names, upstream+"__"+tool.Name)
		}
	}
	return strings.Join(names, " "), nil
}

// callTool returns the text for the model. Pass it on even with IsError: it has the link.
func (sessions userSessions) callTool(ctx context.Context, name string) (string, error) {
	upstream, tool, _ := strings.Cut(name, "__")
	if sessions[upstream] == nil {
		return "", fmt.Errorf("there is no tool %s", name)
	}
	result, err := sessions[upstream].CallTool(ctx, &mcp.CallToolParams{Name: tool})
	if err != nil {
		return "", err
	}
	var texts []string
	for _, content := range result.Content {
		if text, ok := content.(*mcp.TextContent); ok {
			texts = append(texts, text.Text)
		}
	}
	return strings.Join(texts, " "), nil
}

func (sessions userSessions) close() {
	for _, session := range sessions {
		session.Close()
	}
}

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: gosdk <sidecar URL> <upstream>...")
	}
	ctx, sessionsByUser := context.Background(), map[string]userSessions{}
	runCommand := func(user, tool string) (_ string, err error) {
		if sessionsByUser[user] == nil {
			sessionsByUser[user], err = connectSessions(ctx, os.Args[1], os.Args[2:], user)
			if err != nil {
				return "", err
			}
		}
		if tool == "" {
			return sessionsByUser[user].listTools(ctx)
		}
		return sessionsByUser[user].callTool(ctx, tool)
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		user, tool, _ := strings.Cut(lines.Text(), " ")
		output, err := runCommand(user, tool)
		if err != nil {
			output = "failed: " + err.Error()
		}
		fmt.Println(output)
	}
	for _, sessions := range sessionsByUser {
		sessions.close()
	}
}
