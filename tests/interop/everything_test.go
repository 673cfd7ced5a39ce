//go:build interop

package interop

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const longOperation = "trigger-long-running-operation"

// startEverything runs server-everything, and returns a reverse proxy to it. Given a port
// it would listen on every interface, so it is given a socket. package.json pins
// its SDK at 1.30: under 1.32 its event store rejects every resumption.
func startEverything(t *testing.T) http.Handler {
	directory := harness.Must(os.MkdirTemp("", "everything"))(t) //nolint:usetesting // short enough for a socket
	t.Cleanup(func() { os.RemoveAll(directory) })
	socket := filepath.Join(directory, "socket")
	cmd := newNodeCommand(t, peersDirectory+"node_modules/@modelcontextprotocol/server-everything/dist/index.js", "streamableHttp")
	cmd.Env = append(cmd.Env, "PORT="+socket)
	startServer(t, cmd, "listening")

	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "everything"})
	proxy.ErrorLog = log.New(io.Discard, "", 0) // streams are aborted deliberately
	proxy.Transport = &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}}
	return proxy
}

// An everythingSession is a go-sdk client's session with server-everything.
type everythingSession struct {
	t          *testing.T
	fleet      *harness.Fleet
	everything http.Handler
	agent      *harness.Agent
	progress   chan float64
	logs       chan string
}

func TestServerEverything(t *testing.T) {
	t.Parallel()
	everything := startEverything(t)
	for _, session := range []string{"direct", "bridged"} {
		for name, check := range map[string]func(*everythingSession){
			"progress": (*everythingSession).testProgress, "sampling": (*everythingSession).testSampling, "elicitation": (*everythingSession).testElicitation,
			"cancellation": (*everythingSession).testCancellation, "GET stream": (*everythingSession).testLogStream, "resumption": (*everythingSession).testResumption,
			"rejected resumption": (*everythingSession).testRejectedResumption, "same replies": (*everythingSession).testMatchesDirectClient,
		} {
			t.Run(session+"/"+name, func(t *testing.T) { check(newEverythingSession(t, everything, session == "bridged")) })
		}
	}
}

// newEverythingSession creates the client after consent, or for a bridged session before it.
func newEverythingSession(t *testing.T, everything http.Handler, bridged bool) *everythingSession {
	s := &everythingSession{t: t, fleet: newFleet(t), everything: everything, progress: make(chan float64, 1000), logs: make(chan string, 1000)}
	s.serveWithTokenCheck(everything.ServeHTTP)
	sidecar := s.fleet.Start()
	if !bridged {
		sidecar.Connect("alice")
	}
	s.agent = sidecar.NewAgentFor("notes", "alice", servers.AgentOptions{Client: s.clientOptions()})
	if bridged {
		s.fleet.CompleteConsent("alice", s.agent.Call("connect_notes").ConnectURL)
	}
	s.assertEcho()
	return s
}

// serveWithTokenCheck routes requests with a valid token to handler. The fleet's own
// server challenges the rest.
func (s *everythingSession) serveWithTokenCheck(handler http.HandlerFunc) {
	s.fleet.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, challenge http.Handler) {
		if _, isValid := s.fleet.Issuer.Introspect(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")); isValid {
			handler(w, r)
		} else {
			challenge.ServeHTTP(w, r)
		}
	})
}

// clientOptions expire the token while the server waits for the client's response, so that
// the response is rejected once and retried.
//
//nolint:staticcheck // sampling is deprecated, and servers still use it
func (s *everythingSession) clientOptions() *mcp.ClientOptions {
	return &mcp.ClientOptions{
		ProgressNotificationHandler: func(_ context.Context, r *mcp.ProgressNotificationClientRequest) { s.progress <- r.Params.Progress },
		LoggingMessageHandler:       func(_ context.Context, r *mcp.LoggingMessageRequest) { s.logs <- fmt.Sprint(r.Params.Data) },
		CreateMessageHandler: func(_ context.Context, r *mcp.CreateMessageRequest) (*mcp.CreateMessageResult, error) {
			s.fleet.Issuer.InvalidateAccessTokens()
			prompt := r.Params.Messages[0].Content.(*mcp.TextContent).Text
			return &mcp.CreateMessageResult{Role: "assistant", Model: "none", Content: &mcp.TextContent{Text: strings.ToUpper(prompt)}}, nil
		},
		ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			s.fleet.Issuer.InvalidateAccessTokens()
			return &mcp.ElicitResult{Action: "accept", Content: servers.Document{"name": "Zoë"}}, nil
		},
	}
}

func (s *everythingSession) callTool(ctx context.Context, tool string, arguments servers.Document) (*mcp.CallToolResult, error) {
	ctx, cancel := context.WithTimeout(ctx, harness.WaitTimeout)
	defer cancel()
	params := &mcp.CallToolParams{Name: tool, Arguments: arguments}
	params.SetProgressToken("token")
	return s.agent.CallTool(ctx, params)
}

func (s *everythingSession) assertToolResult(tool string, arguments servers.Document, expectedText string) {
	s.t.Helper()
	result := harness.Must(s.callTool(s.t.Context(), tool, arguments))(s.t)
	if text := formatJSON(s.t, result); result.IsError || !strings.Contains(text, expectedText) {
		s.t.Fatalf("%s = %s, expected %q in it", tool, text, expectedText)
	}
}

func formatJSON[T any](t *testing.T, value T) string {
	return string(harness.Must(json.Marshal(value))(t))
}

// waitForRequest returns a request that the server has accepted.
func (s *everythingSession) waitForRequest(description string, matches func(servers.Request) bool) (found servers.Request) {
	s.t.Helper()
	harness.WaitUntil(s.t, description, func() bool {
		return slices.ContainsFunc(s.fleet.Notes.Requests(servers.MCPPath), func(r servers.Request) bool {
			found = r
			return r.Status/100 == 2 && matches(r)
		})
	})
	return found
}

func (s *everythingSession) assertEcho() {
	s.assertToolResult("echo", servers.Document{"message": "héllo"}, "Echo: héllo")
}

func (s *everythingSession) testProgress() {
	s.assertToolResult(longOperation, servers.Document{"duration": 0.3, "steps": 3}, "operation completed")
	for step := 1.0; step <= 3; step++ {
		assertEqual(s.t, "progress", harness.Receive(s.t, s.progress, "progress"), step)
	}
}

// The server has this tool and the next only for a client that declared the capability.
func (s *everythingSession) testSampling() {
	s.assertToolResult("trigger-sampling-request", servers.Document{"prompt": "say this"}, "SAY THIS")
	assertEqual(s.t, "refreshes", len(s.fleet.Issuer.TokenRequests("refresh_token")), 1)
}

func (s *everythingSession) testElicitation() {
	s.assertToolResult("trigger-elicitation-request", servers.Document{}, "Name: Zoë")
	assertEqual(s.t, "refreshes", len(s.fleet.Issuer.TokenRequests("refresh_token")), 1)
}

// testCancellation also shows that events are not buffered, since the call would take an hour.
func (s *everythingSession) testCancellation() {
	ctx, cancel := context.WithCancel(s.t.Context())
	defer cancel()
	streamClosed, callErrors := make(chan struct{}), make(chan error, 1)
	s.serveWithTokenCheck(func(w http.ResponseWriter, r *http.Request) {
		if isToolCall(r, longOperation) {
			defer close(streamClosed)
		}
		s.everything.ServeHTTP(w, r)
	})
	go func() {
		_, err := s.callTool(ctx, longOperation, servers.Document{"duration": 3600, "steps": 18000})
		callErrors <- err
	}()
	harness.Receive(s.t, s.progress, "progress")
	cancel()
	assertEqual(s.t, "cancelled", errors.Is(harness.Receive(s.t, callErrors, "the call to end"), context.Canceled), true)
	harness.Receive(s.t, streamClosed, "the server's stream to be closed")

	call := s.waitForRequest("the call", func(r servers.Request) bool { return r.RPCName() == "tools/call "+longOperation })
	notification := s.waitForRequest("the notification", func(r servers.Request) bool { return r.RPCName() == "notifications/cancelled" })
	var sent struct{ ID json.Number }
	assertEqual(s.t, "parsing the call", json.Unmarshal([]byte(call.Body), &sent), nil)
	assertEqual(s.t, "the notification names the call", strings.Contains(notification.Body, `"requestId":`+string(sent.ID)), true)
	assertEqual(s.t, "the notification's session", notification.Header.Get("Mcp-Session-Id"), call.Header.Get("Mcp-Session-Id"))
	s.assertEcho()
}

// The server sends these messages on the GET stream alone.
func (s *everythingSession) testLogStream() {
	stream := s.waitForRequest("the GET stream", func(r servers.Request) bool { return r.Method == http.MethodGet })
	s.assertToolResult("toggle-simulated-logging", servers.Document{}, "Started")
	_, session, _ := strings.Cut(harness.Receive(s.t, s.logs, "a log message"), "SessionId ")
	assertEqual(s.t, "the session in the message", session, stream.Header.Get("Mcp-Session-Id"))
}

// truncateStream aborts the long operation's stream after its first progress event, and routes the
// resumption request to resumption.
func (s *everythingSession) truncateStream(resumption http.Handler) {
	s.serveWithTokenCheck(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Last-Event-ID") != "":
			resumption.ServeHTTP(w, r)
		case isToolCall(r, longOperation):
			recorder := httptest.NewRecorder()
			s.everything.ServeHTTP(recorder, r)
			s.fleet.Issuer.InvalidateAccessTokens()
			maps.Copy(w.Header(), recorder.Header())
			for event := range strings.SplitAfterSeq(recorder.Body.String(), "\n\n") {
				fmt.Fprint(w, event)
				if strings.Contains(event, "notifications/progress") {
					break
				}
			}
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		default:
			s.everything.ServeHTTP(w, r)
		}
	})
}

func (s *everythingSession) testResumption() {
	s.truncateStream(s.everything)
	s.testProgress()
	s.waitForRequest("the resumed stream", func(r servers.Request) bool { return r.Header.Get("Last-Event-ID") != "" })
}

func (s *everythingSession) testRejectedResumption() {
	s.truncateStream(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusGone) }))
	_, err := s.callTool(s.t.Context(), longOperation, servers.Document{"duration": 0.1, "steps": 2})
	if err == nil || !strings.Contains(err.Error(), "Gone") {
		s.t.Errorf("the call ended with %v, expected the server's 410 Gone", err)
	}
}

func (s *everythingSession) testMatchesDirectClient() {
	t, ctx := s.t, s.t.Context()
	directServer := httptest.NewServer(s.everything)
	defer directServer.Close()
	direct := harness.Must(servers.NewAgent(ctx, directServer.URL+servers.MCPPath, "alice", servers.AgentOptions{Client: s.clientOptions()}))(t)
	defer direct.Close()
	collectReplies := func(a *servers.Agent) []string {
		return []string{
			formatJSON(t, harness.Must(a.ListTools(ctx, nil))(t)),
			formatJSON(t, harness.Must(a.ListPrompts(ctx, nil))(t)),
			formatJSON(t, harness.Must(a.ListResources(ctx, nil))(t)),
			formatJSON(t, harness.Must(a.CallTool(ctx, &mcp.CallToolParams{Name: "get-tiny-image"}))(t)),
		}
	}
	assertEqual(t, "the replies through the sidecar", collectReplies(s.agent.Agent), collectReplies(direct))
}

// isToolCall reports whether r calls a tool, and leaves its body to be read.
func isToolCall(r *http.Request, tool string) bool {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(strings.NewReader(string(body)))
	return servers.Request{Body: string(body)}.RPCName() == "tools/call "+tool
}
