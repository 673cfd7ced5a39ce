package tests

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestProtocolVersionIsLearnedOnceAndSurvivesRediscovery(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	unknown := postStateless(s, "bob", "server/discover")
	assertEqual(t, "the reply while the version is unknown", summarizeReply(unknown), "400 consent_required")
	assertContains(t, "that reply", unknown.Body, `"code":-32022`, `"supported":["2025-11-25"`, "try again: "+f.PublicURL)

	s.Connect("alice")
	s.Connect("carol")
	probes := slices.DeleteFunc(f.Notes.Requests(servers.MCPPath), func(r servers.Request) bool { return r.Header.Get("Authorization") == "" })
	assertEqual(t, "requests with a token", len(probes), 1)

	metadataRequestCount := len(f.Notes.Requests(servers.ResourceMetadataPath))
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true, RejectedAccounts: []string{"alice"}})
	assertEqual(t, "a rejected call", s.Post("alice", harness.FormatToolCall("whoami")).Reason(), "token_rejected")
	assertEqual(t, "whether discovery ran again", len(f.Notes.Requests(servers.ResourceMetadataPath)) > metadataRequestCount, true)
	assertContains(t, "the reply of a new replica", postStateless(f.Start(), "bob", "server/discover").Body,
		`"supportedVersions":["2026-07-28"]`, `"tools":{"listChanged":true}`, `"resultType":"complete"`, `"ttlMs":0`, `"cacheScope":"private"`)
}

func TestLaterProtocolVersionIsStateless(t *testing.T) {
	f := newFleet(t)
	f.Configure("protocol_version 2027-03-01")
	s := f.Start()
	header := []string{"Mcp-Protocol-Version", "2027-03-01"}
	assertContains(t, "server/discover", s.Post("alice", formatRequest("server/discover"), header...).Body, `"supportedVersions":["2027-03-01"]`)
	assertContains(t, "tools/list", s.Post("alice", formatRequest("tools/list"), header...).Body, `"resultType":"complete"`)
}

func TestSessionIsTranslatedForAStatelessServer(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	s.Connect("alice")
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Header.Get("Mcp-Method") == "" {
			servers.ReplyWith(http.StatusBadRequest, `{"jsonrpc":"2.0","id":1,"error":{"code":-32022,"data":{"supported":["2026-07-28"]}}}`)(w, r, next)
			return
		}
		next.ServeHTTP(w, r)
	})
	session := []string{"Mcp-Session-Id", s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")}
	largeCall := `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"arguments":{"a":"` + strings.Repeat("x", 200*kib) + `"},"name":"whoami"}}`
	assertContains(t, "a large call", s.Post("alice", largeCall, session...).Body, `"text":"alice"`)
	assertContains(t, "the request at the server", last(f.Notes.Requests(servers.MCPPath)).Body[:400], `clientInfo":{"name":"test","version":"7"}`)
	assertContains(t, "ping", s.Post("alice", formatRequest("ping"), session...).Body, `"result":{}`)
	unknownMethod := s.Post("alice", formatRequest("unknown/method"), session...)
	assertEqual(t, "the status of an unknown method", unknownMethod.Status, http.StatusOK)

	const inputRequired = `{"jsonrpc":"2.0","id":1,"result":{"resultType":"input_required","requestState":"s"}}`
	for contentType, body := range map[string]string{"application/json": inputRequired, "text/event-stream": "data: " + inputRequired + "\n\n"} {
		f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, body, "Content-Type", contentType))
		assertContains(t, "input_required as "+contentType, s.Post("alice", harness.FormatToolCall("whoami"), session...).Body, `"isError":true`, "make a new MCP client")
	}
}

func TestConnectToolAnswersInEverySession(t *testing.T) {
	for _, isStateless := range []bool{false, true} {
		f := harness.NewFleet(t)
		f.Notes.SetOptions(servers.MCPOptions{Stateless: isStateless})
		s := f.Start()
		s.Connect("alice")
		assertContains(t, "the result", s.NewAgent("alice").Call("connect_notes").Text, "notes is connected")
	}
}

func TestBatchInAStubSession(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	handshake := s.Post("alice", strings.Replace(initializeRequest, "2025-06-18", "2025-03-26", 1))
	session := []string{"Mcp-Session-Id", handshake.Header.Get("Mcp-Session-Id"), "Mcp-Protocol-Version", "2025-03-26"}
	const notification = `{"jsonrpc":"2.0","method":"notifications/initialized"}`
	batch := "[" + notification + "," + formatRequest("tools/list") + "," + harness.FormatToolCall("whoami") + `,{"jsonrpc":"2.0","id":"p","method":"prompts/list"}]`
	assertContains(t, "the batch before consent", s.Post("alice", batch, session...).Body, `[{"jsonrpc":"2.0","id":"r"`, "connect_notes", `"id":1`, `"isError":true`, `"prompts":[]`)
	assertEqual(t, "a batch of notifications", s.Post("alice", "["+notification+"]", session...).Status, http.StatusAccepted)

	s.Connect("alice")
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(string(body)))
		if strings.Contains(string(body), "prompts/list") {
			servers.WriteJSON(w, http.StatusOK, servers.Document{"jsonrpc": "2.0", "id": "p", "error": servers.Document{"code": -32601}})
			return
		}
		next.ServeHTTP(w, r)
	})
	reply := s.Post("alice", batch, session...).Body
	assertContains(t, "the batch after consent", reply, `"name":"whoami"`, `"text":"alice"`, `"id":"p","result":{"prompts":[]}`)
	assertEqual(t, "its responses", strings.Count(reply, "data: {"), 3)
}
