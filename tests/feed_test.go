package tests

import (
	"net/http"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// Without the change feed, the other replica would use its cached grant for ten minutes.
func TestDisconnectAndRevokeReachAnotherReplica(t *testing.T) {
	f := newFleet(t)
	f.Issuer.Intercept("/revoke", servers.ReplyWith(http.StatusOK, "")) // the tokens stay valid
	writer, reader := f.Start(), f.Start()
	for user, disconnect := range map[string]func(){
		"alice": func() { writer.Disconnect("alice") },
		"bob":   func() { mustRunCommand(t, writer, "grants", "revoke", "--user", "bob") },
	} {
		getReason := func() string { return reader.Post(user, harness.FormatToolCall("whoami")).Reason() }
		assertEqual(t, "the reason before consent", getReason(), "consent_required")
		writer.Connect(user)
		assertEqual(t, "the reason right after consent", getReason(), "")
		disconnect()
		harness.WaitUntil(t, user+" is asked for consent", func() bool { return getReason() == "consent_required" })
	}
}
