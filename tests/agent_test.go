package tests

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const initializeRequest = `{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18",` +
	`"capabilities":{"sampling":{}},"clientInfo":{"name":"test","version":"7"}}}`

func formatRequest(method string) string {
	return `{"jsonrpc":"2.0","id":"r","method":"` + method + `"}`
}

func summarizeReply(r harness.Reply) string {
	return strings.TrimSpace(fmt.Sprint(r.Status, " ", r.Reason()))
}

func TestInvalidAgentRequestsAreRejected(t *testing.T) {
	f := newFleet(t)
	f.Upstreams += "max_body 1KiB"
	s := f.Start()
	s.Connect("alice")
	before, call := len(f.Notes.Requests("/")), harness.FormatToolCall("whoami")

	for name, header := range map[string][]string{
		"missing":       nil,
		"empty":         {"X-End-User", ""},
		"repeated":      {"X-End-User", "alice", "X-End-User", "alice"},
		"underscores":   {"X_End_User", "alice"},
		"an Origin":     {"X-End-User", "alice", "Origin", "http://" + s.AgentAddress},
		"DNS rebinding": {"X-End-User", "alice", "Host", "evil.example"},
	} {
		assertEqual(t, name, summarizeReply(s.Do(http.MethodPost, s.URL("/notes"), call, header...)), "403 no_user")
	}
	for _, path := range []string{"/", "/nope", "/Notes", "/notes/", "/notes/admin", "/notes?x=1", "/notes?", "/notes/../notes", "//notes", "/%6eotes", "/_sidecar/connections/nope"} {
		assertEqual(t, path, summarizeReply(s.Do(http.MethodPost, s.URL(path), call, "X-End-User", "alice")), "404 unknown_upstream")
	}
	assertEqual(t, "TRACE", summarizeReply(s.Do(http.MethodTrace, s.URL("/notes"), "", "X-End-User", "alice")), "404 unknown_upstream")
	assertEqual(t, "a large body", summarizeReply(s.Post("alice", call+strings.Repeat(" ", 1024))), "413 too_large")
	assertEqual(t, "requests forwarded", len(f.Notes.Requests("/"))-before, 0)
	for _, reason := range []string{"no_user", "unknown_upstream", "too_large"} {
		s.WaitForOutput(t, `"reason":"`+reason+`"`)
	}
}

func TestHeaderFiltering(t *testing.T) {
	f := newFleet(t)
	f.Upstreams += "agent_user header X-Person"
	s := f.Start()
	status := s.Do(http.MethodGet, s.URL("/_sidecar/connections"), "", "X-Person", "alice")
	var links struct{ Connections []harness.Connection }
	if err := json.Unmarshal([]byte(status.Body), &links); err != nil {
		t.Fatal(err)
	}
	f.CompleteConsent("alice", links.Connections[0].ConnectURL)
	assertEqual(t, "the default header alone", summarizeReply(s.Post("alice", formatRequest("ping"))), "403 no_user")
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, "{}",
		"Set-Cookie", "a=b", "X-Sidecar-Error", "consent_required", "WWW-Authenticate", "Bearer", "X-Request-Id", "7"))

	strippedHeaders := []string{"X-Person", "alice", "X-End-User", "bob", "Cookie", "a=b", "X-Forwarded-Proto", "http", "X-Forwarded-For", "192.0.2.1",
		"Forwarded", "for=192.0.2.1", "Proxy-Authorization", "x", "Accept-Encoding", "gzip", "Connection", "X-Hop", "X-Hop", "1"}
	forwardedHeaders := []string{"Mcp-Protocol-Version", "2026-07-28", "Mcp-Param-Region", "a", "Mcp-Param-Tenant_id", "b", "Mcp-Param-A.b_c", "c", "Traceparent", "d", "Last-Event-Id", "e"}
	reply := s.Do(http.MethodPost, s.URL("/notes"), formatRequest("ping"), append(append([]string{"Authorization", "Bearer agents-own", "User-Agent", ""}, strippedHeaders...), forwardedHeaders...)...)

	received := last(f.Notes.Requests(servers.MCPPath))
	for i := 0; i < len(strippedHeaders); i += 2 {
		assertEqual(t, strippedHeaders[i], received.Header.Get(strippedHeaders[i]), "")
	}
	for i := 0; i < len(forwardedHeaders); i += 2 {
		assertEqual(t, forwardedHeaders[i], received.Header.Get(forwardedHeaders[i]), forwardedHeaders[i+1])
	}
	assertContains(t, "Authorization", fmt.Sprint(received.Header["Authorization"]), "[Bearer "+servers.SecretPrefix)
	assertEqual(t, "Host", "http://"+received.Host, f.Notes.URL)
	assertEqual(t, "response headers", fmt.Sprint(reply.Header["Set-Cookie"], reply.Header["X-Sidecar-Error"], reply.Header["Www-Authenticate"], reply.Header["X-Request-Id"]), "[] [] [] [7]")
	for _, r := range append(f.Notes.Requests("/.well-known"), append(f.Issuer.Requests("/token"), received)...) {
		assertEqual(t, "User-Agent to "+r.Path, r.Header.Get("User-Agent"), "mcp-sidecar")
	}
}

func TestSessionBelongsToOneUserAndUpstream(t *testing.T) {
	f := newFleet(t)
	other := f.NewMCP(f.Issuer)
	f.Upstreams += "upstream other " + other.Endpoint()
	a, b := f.Start(), f.Start()
	stubSession := a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	a.Connect("alice")
	a.Connect("bob")
	session := a.NewAgent("alice").ID()
	upstreamID := last(f.Notes.Requests(servers.MCPPath)).Header.Get("Mcp-Session-Id")
	assertEqual(t, "the agent's id extends the server's", strings.HasPrefix(session, upstreamID+"."), true)

	before, beforeOther := len(f.Notes.Requests("/")), len(other.Requests("/"))
	call := harness.FormatToolCall("whoami")
	assertEqual(t, "another user", summarizeReply(b.Post("bob", call, "Mcp-Session-Id", session)), "403 wrong_session")
	assertEqual(t, "another user's stub session", summarizeReply(b.Post("bob", call, "Mcp-Session-Id", stubSession)), "403 wrong_session")
	assertEqual(t, "the unsigned id", summarizeReply(b.Post("alice", call, "Mcp-Session-Id", upstreamID)), "403 wrong_session")
	assertEqual(t, "two ids", summarizeReply(b.Post("alice", call, "Mcp-Session-Id", session, "Mcp-Session-Id", "x")), "403 wrong_session")
	assertEqual(t, "another upstream", summarizeReply(b.Do(http.MethodPost, b.URL("/other"), call, "X-End-User", "alice", "Mcp-Session-Id", session)), "403 wrong_session")
	for _, method := range []string{http.MethodGet, http.MethodDelete} {
		assertEqual(t, method, summarizeReply(b.Do(method, b.URL("/notes"), "", "X-End-User", "bob", "Mcp-Session-Id", session)), "403 wrong_session")
	}
	assertEqual(t, "requests forwarded", len(f.Notes.Requests("/"))-before+len(other.Requests("/"))-beforeOther, 0)
	assertContains(t, "its own user, on another replica", b.Post("alice", call, "Mcp-Session-Id", session).Body, `"text":"alice"`)
}

func TestErrorResponseMatchesRequestType(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	f.Notes.Close()

	var reply struct {
		ID     string
		Result struct {
			IsError bool
			Meta    map[string]servers.ErrorDetails `json:"_meta"`
		}
		Error struct {
			Code int
			Data servers.ErrorDetails
		}
	}
	for body, expected := range map[string]string{
		formatRequest("resources/read"):                                          "200 upstream_unavailable r false 0 -31000 notes",
		formatRequest("tools/list"):                                              "200 upstream_unavailable r false 1 0 ",
		`{"jsonrpc":"2.0","id":"c","method":"tools/call","params":{"name":"x"}}`: "200 upstream_unavailable c true 1 0 ",
		`{"jsonrpc":"2.0","method":"notifications/cancelled"}`:                   "502 upstream_unavailable  false 0 -31000 notes",
		`{"jsonrpc":"2.0","id":"a","result":{}}`:                                 "502 upstream_unavailable  false 0 -31000 notes",
		"[" + formatRequest("ping") + "]":                                        "200 upstream_unavailable r false 0 -31000 notes",
		"not JSON":                                                               "502 upstream_unavailable  false 0 -31000 notes",
	} {
		actual, r := reply, s.Post("alice", body)
		assertEqual(t, "whether the reply is a batch", r.Body[0] == '[', body[0] == '[')
		if err := json.Unmarshal([]byte(strings.Trim(r.Body, "[]\n")), &actual); err != nil {
			t.Fatal(err)
		}
		assertEqual(t, body, fmt.Sprintf("%s %s %t %d %d %s", summarizeReply(r), actual.ID, actual.Result.IsError, len(actual.Result.Meta), actual.Error.Code, actual.Error.Data.Upstream), expected)
	}
	s.WaitForOutput(t, `"step":"forward"`)
}

func TestStubServerRespondsBeforeConsent(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	assertContains(t, "server/discover", s.Post("alice", formatRequest("server/discover")).Body, `"code":-32022`, `"connect_url":"`+f.PublicURL)
	initializeReply := s.Post("alice", initializeRequest)
	assertContains(t, "initialize", initializeReply.Body, `"protocolVersion":"2025-06-18"`, `"capabilities":{"tools":{"listChanged":true},"prompts":{"listChanged":true},"resources":{"listChanged":true}}`)
	session := []string{"Mcp-Session-Id", initializeReply.Header.Get("Mcp-Session-Id")}

	for method, expected := range map[string]string{"tools/list": `"name":"connect_notes"`, "prompts/list": `"prompts":[]`,
		"resources/list": `"resources":[]`, "resources/templates/list": `"resourceTemplates":[]`} {
		old := s.Post("alice", formatRequest(method), session...)
		assertEqual(t, method, summarizeReply(old), "200 consent_required")
		assertContains(t, method, old.Body, expected)
		assertNotContains(t, method, old.Body, "resultType", "ttlMs", "cacheScope")
		assertContains(t, method+" at 2026-07-28", s.Post("alice", formatRequest(method), "Mcp-Protocol-Version", "2026-07-28").Body,
			expected, `"resultType":"complete"`, `"ttlMs":0`, `"cacheScope":"private"`)
	}
	assertContains(t, "ping", s.Post("alice", formatRequest("ping"), session...).Body, `"result":{}`)
	assertContains(t, "the connect tool", s.Post("alice", harness.FormatToolCall("connect_notes"), session...).Body, "try again: "+f.PublicURL+"/connect/notes")
	assertEqual(t, "a notification", summarizeReply(s.Post("alice", `{"jsonrpc":"2.0","method":"notifications/initialized"}`, session...)), "202 consent_required")
	stream := harness.Must(s.Send(t.Context(), http.MethodGet, s.URL("/notes"), "", append(session, "X-End-User", "alice")...))(t)
	assertEqual(t, "GET", fmt.Sprint(stream.StatusCode, stream.Header["Content-Type"]), "200 [text/event-stream]")
	stream.Body.Close()
	assertEqual(t, "DELETE", summarizeReply(s.Do(http.MethodDelete, s.URL("/notes"), "", append(session, "X-End-User", "alice")...)), "204 consent_required")
}

func TestStubSessionIsBridgedAfterConsent(t *testing.T) {
	f := newFleet(t)
	a, b := f.Start(), f.Start()
	session := []string{"Mcp-Session-Id", a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")}
	a.Connect("alice")
	listHandshakes := func() (found []servers.Request) {
		for _, r := range f.Notes.Requests(servers.MCPPath) {
			if r.RPCName() == "initialize" && r.Status == http.StatusOK {
				found = append(found, r)
			}
		}
		return found
	}

	assertContains(t, "the connect tool", a.Post("alice", harness.FormatToolCall("connect_notes"), session...).Body, "List the tools again")
	assertContains(t, "the tools", a.Post("alice", formatRequest("tools/list"), session...).Body, `"whoami"`)
	a.Reload()
	assertContains(t, "a call", a.Post("alice", harness.FormatToolCall("whoami"), session...).Body, `"text":"alice"`)
	assertEqual(t, "upstream sessions", len(listHandshakes()), 1)
	assertContains(t, "the sidecar's handshake", listHandshakes()[0].Body, `"protocolVersion":"2025-06-18"`, `"capabilities":{"sampling":{}}`, `"name":"test"`)

	assertContains(t, "a call on another replica", b.Post("alice", harness.FormatToolCall("whoami"), session...).Body, `"text":"alice"`)
	assertEqual(t, "upstream sessions", len(listHandshakes()), 2)

	// The server closes its sessions. Forwarding its 404 would terminate the client.
	for upstreamSession := range f.Notes.SDK.Sessions() {
		upstreamSession.Close()
	}
	assertEqual(t, "the first call after the close", summarizeReply(a.Post("alice", harness.FormatToolCall("whoami"), session...)), "200 upstream_unavailable")
	assertContains(t, "the second call", a.Post("alice", harness.FormatToolCall("whoami"), session...).Body, `"text":"alice"`)
	assertEqual(t, "DELETE", summarizeReply(a.Do(http.MethodDelete, a.URL("/notes"), "", append(session, "X-End-User", "alice")...)), "204")
	assertEqual(t, "the last request upstream", last(f.Notes.Requests(servers.MCPPath)).Method, http.MethodDelete)
}

func TestEventsAreStreamedOnPostAndGet(t *testing.T) {
	for _, name := range []string{"connected first", "bridged"} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			s := f.Start()
			progress := make(chan string, 100)
			options := servers.AgentOptions{Client: &mcp.ClientOptions{ProgressNotificationHandler: func(_ context.Context, r *mcp.ProgressNotificationClientRequest) {
				progress <- r.Params.Message
			}}}
			if name == "connected first" {
				s.Connect("alice")
			}
			agent := s.NewAgentFor("notes", "alice", options)
			s.Connect("alice")

			done := make(chan error)
			go func() {
				_, err := agent.CallTool(t.Context(), &mcp.CallToolParams{Name: "wait", Meta: mcp.Meta{"progressToken": "p"}})
				done <- err
			}()
			assertEqual(t, "an event before the reply ends", harness.Receive(t, progress, "progress on the POST"), "waiting")
			f.Notes.Release <- struct{}{}
			assertEqual(t, "the call's error", harness.Receive(t, done, "the result"), nil)

			s.Reload() // must not close the stream
			harness.WaitUntil(t, "an event on the GET stream", func() bool {
				for session := range f.Notes.SDK.Sessions() {
					_ = session.NotifyProgress(context.Background(), &mcp.ProgressNotificationParams{ProgressToken: "q", Message: "unsolicited"}) // fails until the stream is open
				}
				return len(progress) > 0
			})
			assertEqual(t, "that event", <-progress, "unsolicited")
		})
	}
}

func TestStreamFlushesHeadersAndClosesOnDisconnect(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	events := make(chan string)
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
		for w.(http.Flusher).Flush(); r.Context().Err() == nil; w.(http.Flusher).Flush() {
			select {
			case event := <-events:
				fmt.Fprintf(w, "data: %s\n\n", event)
			case <-r.Context().Done():
			}
		}
	})

	resp := harness.Must(s.Send(t.Context(), http.MethodPost, s.URL("/notes"), formatRequest("subscriptions/listen"), "X-End-User", "alice"))(t)
	defer resp.Body.Close()
	stream := bufio.NewReader(resp.Body)
	events <- "before"
	assertEqual(t, "the first event", harness.Must(stream.ReadString('\n'))(t), "data: before\n")
	s.Disconnect("alice")
	events <- "after"
	assertEqual(t, "the rest", string(harness.Must(io.ReadAll(stream))(t)), "\n")
}

func TestUpstreamRedirectIsNotFollowed(t *testing.T) {
	f := newFleet(t)
	other := f.NewMCP(f.Issuer)
	s := f.Start()
	s.Connect("alice")
	for _, status := range []int{301, 302, 307, 308} {
		f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(status, "", "Location", other.Endpoint()+"?key="+servers.SecretPrefix))
		reply := s.Post("alice", harness.FormatToolCall("whoami"))
		assertEqual(t, "the response", summarizeReply(reply)+reply.Header.Get("Location"), "200 misconfigured")
		assertContains(t, "the message", reply.Body, f.Notes.Endpoint(), other.Endpoint(), "`upstream` URL")
	}
	assertEqual(t, "requests to the redirect target", len(other.Requests("/")), 0)
}

func TestStatelessServerWorksAfterConsent(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	beforeConsent := s.NewAgent("alice")
	f.CompleteConsent("alice", beforeConsent.Call("connect_notes").ConnectURL)
	beforeConsent.AssertAccount("alice")
	afterConsent := s.NewAgent("alice")
	assertEqual(t, "a new client's revision", afterConsent.InitializeResult().ProtocolVersion, "2026-07-28")
	afterConsent.AssertAccount("alice")
}
