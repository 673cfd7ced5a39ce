package tests

import (
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// assertStubbedUntil expects a new client to get one tool that names the cause, and after
// endFault a notification and the real tools.
func assertStubbedUntil(t *testing.T, s *harness.Sidecar, reason, cause string, endFault func()) {
	t.Helper()
	for _, body := range []string{initializeRequest, formatRequest("tools/list")} {
		strict := s.Post("alice", body, "X-Sidecar-Strict", "true")
		assertContains(t, "the strict reply", strict.Body, `"code":-31000`, `"reason":"`+reason, cause)
	}
	handshake := s.Post("alice", initializeRequest)
	assertEqual(t, "initialize", summarizeReply(handshake), "200 "+reason)
	session := []string{"Mcp-Session-Id", handshake.Header.Get("Mcp-Session-Id")}
	events := openEventStream(t, s, "alice", http.MethodGet, "", session...)
	assertEqual(t, "notifications/initialized", s.Post("alice", `{"jsonrpc":"2.0","method":"notifications/initialized"}`, session...).Status, http.StatusAccepted)
	tools := s.Post("alice", formatRequest("tools/list"), session...).Body
	assertContains(t, "the tools", tools, `"name":"connect_notes"`, cause)
	assertNotContains(t, "the tools", tools, "may have acted")

	endFault()
	assertContains(t, "the event", harness.Receive(t, events, toolsChanged), toolsChanged)
	assertContains(t, "a call", s.Post("alice", harness.FormatToolCall("whoami"), session...).Body, `"text":"alice"`)
}

func TestStoppedServerIsStubbed(t *testing.T) {
	f := newFleet(t)
	f.Start().Connect("alice")
	f.Notes.Close()
	s := f.Start() // has no pooled connection
	refused := s.Post("alice", harness.FormatToolCall("whoami"))
	assertEqual(t, "a call", summarizeReply(refused), "200 upstream_unavailable")
	assertNotContains(t, "a call", refused.Body, "may have acted")
	assertStubbedUntil(t, s, "upstream_unavailable", "did not answer", func() { harness.Must(0, f.Notes.Restart())(t) })
}

func TestHungServerIsStubbed(t *testing.T) {
	for _, contentType := range []string{"", "application/json", "text/event-stream"} {
		t.Run("header "+contentType, func(t *testing.T) {
			f := newFleet(t)
			f.Configure("handshake_timeout 1s")
			s := f.Start()
			s.Connect("alice")
			f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
				if contentType != "" {
					w.Header().Set("Content-Type", contentType)
					w.(http.Flusher).Flush()
				}
				<-r.Context().Done()
			})
			assertStubbedUntil(t, s, "upstream_unavailable", "within 1s, which `handshake_timeout` sets", func() { f.Notes.Intercept(servers.MCPPath, nil) })
		})
	}
}

func TestFailingIssuerIsStubbed(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	f.Issuer.InvalidateAccessTokens()
	f.Issuer.Intercept("/token", servers.ReplyWith(http.StatusServiceUnavailable, ""))
	assertStubbedUntil(t, s, "issuer_unavailable", "Step refresh", func() { f.Issuer.Intercept("/token", nil) })
}

func TestReplicaThatStartsWithoutVaultIsStubbed(t *testing.T) {
	t.Parallel()
	vault := harness.NewDedicatedVault(t)
	f := harness.NewFleetOn(t, vault)
	f.Configure("handshake_timeout 2s")
	f.Start().Connect("alice")
	vault.Signal(syscall.SIGSTOP)
	resume := func() { vault.Signal(syscall.SIGCONT) }
	defer resume()
	assertStubbedUntil(t, f.Start(), "store_unavailable", "token store", resume)
}

func TestHandshakeTimeoutDoesNotLimitAToolCall(t *testing.T) {
	f := newFleet(t)
	f.Configure("handshake_timeout 1s")
	s := f.Start()
	s.Connect("alice")
	callArrived, release := make(chan struct{}), make(chan struct{})
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		if r.Header.Get("Mcp-Method") == "tools/list" {
			<-r.Context().Done()
			return
		}
		close(callArrived)
		<-release
		servers.WriteJSON(w, http.StatusOK, servers.Document{"id": 1, "result": "done"})
	})
	go func() {
		defer close(release)
		<-callArrived
		_, _ = s.TryDo(http.MethodPost, s.URL("/notes"), formatRequest("tools/list"), "X-End-User", "alice", "Mcp-Method", "tools/list") // returns at the timeout
	}()
	assertContains(t, "the call", s.Post("alice", harness.FormatToolCall("initialize")).Body, "done")
}

func TestStrictRequestFailsWithoutConsent(t *testing.T) {
	f := newFleet(t)
	f.Configure("protocol_version 2026-07-28")
	s := f.Start()
	for _, body := range []string{initializeRequest, formatRequest("server/discover"), formatRequest("tools/list"), formatRequest("prompts/list")} {
		reply := s.Post("alice", body, "X-Sidecar-Strict", "true")
		assertContains(t, body, reply.Body, `"error":`, `"reason":"consent_required"`, f.PublicURL+"/connect/notes")
		assertEqual(t, "the session id", reply.Header.Get("Mcp-Session-Id"), "")
	}
	assertEqual(t, "the header at the server", last(f.Notes.Requests(servers.MCPPath)).Header.Get("X-Sidecar-Strict"), "")
}

func TestEveryErrorHasTheRequestID(t *testing.T) {
	f := newFleet(t)
	f.Upstreams += "max_body 256KiB"
	s := f.Start()
	idLast := `{"method":"tools/call","params":{"name":"x","arguments":{"a":"` + strings.Repeat("x", 300*kib) + `"}},"jsonrpc":"2.0","id":"r"}`
	for expected, reply := range map[string]harness.Reply{
		"403 no_user":          s.Do(http.MethodPost, s.URL("/notes"), idLast),
		"404 unknown_upstream": s.Do(http.MethodPost, s.URL("/nope"), formatRequest("ping"), "X-End-User", "alice"),
		"403 wrong_session":    s.Post("alice", formatRequest("ping"), "Mcp-Session-Id", "x"),
		"413 too_large":        s.Post("alice", idLast),
	} {
		assertEqual(t, "the reply", summarizeReply(reply), expected)
		assertContains(t, expected, reply.Body, `"id":"r"`)
	}
	assertContains(t, "the error for a notification", s.Do(http.MethodPost, s.URL("/notes"), `{"jsonrpc":"2.0","method":"notifications/cancelled"}`).Body, `"id":""`)
}
