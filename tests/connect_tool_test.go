package tests

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestConnectToolReportsTheResultOfItsProbe(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	session := s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	callConnectTool := func() harness.Reply {
		return s.Post("alice", harness.FormatToolCall("connect_notes"), "Mcp-Session-Id", session)
	}
	s.Connect("alice")
	assertContains(t, "the result", callConnectTool().Body, "notes is connected")

	for status, expectedReason := range map[int]string{403: "token_rejected", 429: "upstream_unavailable", 500: "upstream_unavailable"} {
		f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(status, ""))
		reply := callConnectTool()
		assertEqual(t, fmt.Sprint("the reason after ", status), reply.Reason(), expectedReason)
		assertContains(t, "the result", reply.Body, `"isError":true`, fmt.Sprint("answered ", status))
		assertNotContains(t, "the result", reply.Body, "is connected")
	}

	s.Disconnect("alice")
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, `{"jsonrpc":"2.0","id":1,"result":{"tools":[]}}`))
	assertContains(t, "the result without a token", callConnectTool().Body, "is not connected", "List the tools again")
}
